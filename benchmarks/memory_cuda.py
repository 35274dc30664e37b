"""Predicted memory against `measure` on this machine's CUDA device, for models of several families.

    python benchmarks/memory_cuda.py [--batch N] [--only NAME ...]

Needs a GPU, torchvision and transformers. A model that does not fit the card is skipped.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from memory_accuracy import COUNTERS, build, spread
from torch import nn

from retiarii_py.profiler import measure, on_meta, profile

IMAGE_MODELS = ('resnet50', 'vgg16', 'mobilenet_v3_large', 'regnet_y_1_6gf', 'convnext_tiny', 'vit_b_16', 'swin_t')


def language_model(name: str, batch: int) -> tuple[nn.Module, Any]:
    return build(name), {
        key: torch.ones(batch, 128, dtype=torch.long) for key in ('input_ids', 'attention_mask', 'labels')
    }


def image_model(name: str, batch: int) -> tuple[nn.Module, Any]:
    return build(name), torch.empty(batch, 3, 224, 224, device='meta')


def sequence_model(make: Callable[[], nn.Module], batch: int) -> tuple[nn.Module, Any]:
    with on_meta():
        return make(), torch.empty(512, batch, 512, device='meta')


CASES: dict[str, Callable[[int], tuple[nn.Module, Any]]] = {
    **{name: partial(image_model, name) for name in IMAGE_MODELS},
    **{name: partial(language_model, name) for name in ('hf_llama_m', 'hf_gpt2_medium')},
    'lstm': partial(sequence_model, lambda: nn.LSTM(512, 1024, 3)),
    'gru': partial(sequence_model, lambda: nn.GRU(512, 1024, 2, bidirectional=True)),
    'encoder_layer': partial(sequence_model, lambda: nn.TransformerEncoderLayer(512, 8)),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--batch', type=int, default=16)
    parser.add_argument('--only', nargs='+', choices=CASES, default=list(CASES), metavar='NAME', help='only these')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error('no CUDA device is available')
    errors: dict[str, list[float]] = {counter: [] for counter in COUNTERS}
    print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}, batch {args.batch}')
    for name, precision, training in itertools.product(args.only, ('fp32', 'fp16'), (True, False)):
        model, inputs = CASES[name](args.batch)
        case = f'{name:20}{precision} {"training" if training else "inference":10}'
        predicted = profile(model, inputs, precision=precision, training=training)
        try:
            measured = measure(model, inputs, precision=precision, training=training)
        except torch.OutOfMemoryError:
            print(case, 'does not fit this GPU')
            continue
        for counter, found in errors.items():
            found.append(getattr(predicted, f'peak_{counter}') / getattr(measured, f'peak_{counter}') - 1)
        print(case, *(f'{counter} {found[-1]:+7.2%}' for counter, found in errors.items()))
    for counter, found in errors.items():
        if len(found) > 1:
            print('peak {}: median error {:.2%}, 95th percentile {:.2%}'.format(counter, *spread(found)))
    return 0


if __name__ == '__main__':
    raise SystemExit(main())
