"""How many published models get a figure from `profile`.

    python benchmarks/profiler_coverage.py [--timm N] [timm] [torchvision] [transformers]

Needs those packages. No weights are downloaded. The timm models are a seeded sample, so a smaller N is a prefix.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import warnings
from collections.abc import Callable, Iterator

import torch

from retiarii_py.profiler import Profile, on_meta, profile

Cases = Iterator[tuple[str, Callable[[], Profile]]]

LANGUAGE_MODELS = {
    'AutoModelForCausalLM': 'gpt2 llama mistral qwen2 qwen3 gemma2 phi3 gpt_neox opt bloom mixtral qwen2_moe olmoe',
    'AutoModelForMaskedLM': 'bert roberta distilbert deberta-v2 modernbert',
    'AutoModelForSeq2SeqLM': 't5 bart',
}


def timm_model(name: str) -> Profile:
    """At its own resolution."""
    import timm

    with on_meta():
        model = timm.create_model(name)
    return profile(model, torch.empty(2, *model.pretrained_cfg['input_size'], device='meta'))


def timm_cases(count: int) -> Cases:
    """A sample of all its architectures."""
    import timm

    names = timm.list_models()
    random.Random(0).shuffle(names)
    return ((name, functools.partial(timm_model, name)) for name in names[:count])


def torchvision_model(name: str, detects: bool) -> Profile:
    """A detector gets real targets."""
    import torchvision

    with on_meta():
        model = torchvision.models.get_model(name, weights_backbone=None)
    images = torch.empty(2, 3, 320, 320, device='meta')
    target = {
        'boxes': torch.tensor([[10.0, 10, 99, 99], [50, 60, 300, 200]]),
        'labels': torch.tensor([1, 1]),
        'masks': torch.ones(2, 320, 320, dtype=torch.uint8),
        'keypoints': torch.tensor([70.0, 70, 1]).repeat(2, 17, 1),
    }
    return profile(model, (list(images), [target, target]) if detects else images)


def torchvision_cases(count: int) -> Cases:
    """Every detector and segmenter."""
    from torchvision import models

    for module in (models.detection, models.segmentation):
        for name in models.list_models(module):
            yield name, functools.partial(torchvision_model, name, module is models.detection)


def language_model(head: str, kind: str) -> Profile:
    """The default configuration with two layers, and the experts' plain loop where there are any."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, decoder_start_token_id=0)
    options = {'experts_implementation': 'eager'} if kind in ('mixtral', 'qwen2_moe', 'olmoe') else {}
    with on_meta():
        model = getattr(transformers, head).from_config(config, **options)
    tokens = torch.full((2, 64), 5)
    return profile(model, {'input_ids': tokens, 'attention_mask': torch.ones_like(tokens), 'labels': tokens})


def transformers_cases(count: int) -> Cases:
    """Twenty architectures."""
    for head, kinds in LANGUAGE_MODELS.items():
        for kind in kinds.split():
            yield kind, functools.partial(language_model, head, kind)


LIBRARIES = {'torchvision': torchvision_cases, 'transformers': transformers_cases, 'timm': timm_cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('libraries', nargs='*', metavar='LIBRARY', help='by default all three')
    parser.add_argument('--timm', type=int, default=300, metavar='N', help='the size of the sample (default: 300)')
    args = parser.parse_args()
    os.environ['HF_HUB_OFFLINE'] = '1'
    warnings.simplefilter('ignore')
    for library in args.libraries or LIBRARIES:
        results: list[Profile | None] = []
        for name, run in LIBRARIES[library](args.timm):
            try:
                result = run()
                outcome = f'{result.peak_allocated >> 20} MiB, {len(result.notes)} notes'
            except Exception as error:
                result = None
                outcome = f'FAILED {error!r:.300}'
            results.append(result)
            print(f'  {name:45} {outcome}', flush=True)
        figures = [result for result in results if result is not None]
        noted = sum(bool(result.notes) for result in figures)
        print(f'{library}: {len(figures)} of {len(results)} give a figure, {noted} of them with a note')


if __name__ == '__main__':
    main()
