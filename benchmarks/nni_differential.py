"""Do NNI 2.10.1 and this package read the same spaces the same way?

Both import `nni_spaces.py`, each in a process of its own. NNI draws the samples and exports them as JSON. Compared are
the labels, the candidates, which graphs are invalid, and each fixed model's `state_dict` keys, its output, and
the weights that it inherits under `original_state_dict_hooks`. No server is started.

    python benchmarks/nni_differential.py [--spaces 100] [--samples 5] [--nni2 PYTHON]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import logging
import random
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from nni_environment import add_nni2_argument, nni2_python

_DRAWS = 200


def candidates_of(model: Any, mutators: list[Any]) -> dict[str, Any]:
    """What each label offers, as text: NNI names a list's layers '0' and '1', and we 0 and 1."""
    offered = {mutator.label: mutator.dry_run(model)[0] for mutator in mutators}
    return {label: [list(map(str, draw)) for draw in draws] for label, draws in offered.items() if draws}


def with_known_weights(model: torch.nn.Module) -> torch.nn.Module:
    """`model`, with weights that depend only on their names."""
    for name, weight in model.named_parameters():
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) / 3
    return model


def first_values(model: torch.nn.Module) -> dict[str, float]:
    return {name: weight.flatten()[0].item() for name, weight in model.named_parameters()}


@functools.lru_cache(1)
def whole_weights(seed: int) -> dict[str, torch.Tensor]:
    from nni_spaces import Space

    return with_known_weights(Space(seed)).state_dict()


def behaviour(seed: int, sample: dict[str, Any]) -> dict[str, Any] | str:
    """What the fixed model holds and computes."""
    from nni.retiarii import InvalidMutation, fixed_arch
    from nni.retiarii.utils import original_state_dict_hooks
    from nni_spaces import WIDTH, Space

    try:
        with fixed_arch(sample, verbose=False):
            model = with_known_weights(Space(seed)).eval()
    except InvalidMutation:
        return 'invalid'
    output = model(torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH))
    before = first_values(model)
    # A layer whose width was chosen does not fit the space's weights. Torch says so after loading all the rest.
    with original_state_dict_hooks(model), contextlib.suppress(RuntimeError):
        model.load_state_dict(whole_weights(seed), strict=False)
    return {
        'keys': [[name, list(weight.shape)] for name, weight in model.state_dict().items()],
        'inherited weights': {name: value for name, value in first_values(model).items() if value != before[name]},
        'outputs': output.flatten().tolist(),
    }


def observe_nni(spaces: int, samples: int) -> list[dict[str, Any]]:
    """NNI's reading of each space, and of samples that its own mutators draw."""
    from nni.retiarii import InvalidMutation, Sampler
    from nni.retiarii.execution.utils import get_mutation_dict
    from nni.retiarii.nn.pytorch.mutator import extract_mutation_from_pt_module
    from nni_spaces import SETTINGS, Space

    class Drawn(Sampler):
        def choice(self, candidates: list[Any], *context: Any) -> Any:
            return rng.choice(candidates)

    def draw(model: Any, mutators: list[Any]) -> tuple[dict[str, Any], bool]:
        """A sample, and whether it is valid. The mutators that can refuse one come after all the draws."""
        try:
            for mutator in mutators:
                model = mutator.bind_sampler(Drawn()).apply(model)
        except InvalidMutation:
            return get_mutation_dict(model), False
        return get_mutation_dict(model), True

    records = []
    for seed in range(spaces):
        rng, space = random.Random(seed), extract_mutation_from_pt_module(Space(seed))
        cases: list[dict[str, Any]] = []
        for attempt in range(_DRAWS):
            sample, valid = draw(*space)
            if valid or attempt == 0:
                SETTINGS['list_repeats'] = True
                case = {'sample': sample, 'expected': behaviour(seed, sample)}
                SETTINGS['list_repeats'] = False
                try:
                    case['shifted'] = bool(differences(case['expected'], behaviour(seed, sample)))
                except (KeyError, ValueError, IndexError, TypeError, AssertionError):
                    case['shifted'] = True
                # A list also builds the blocks past the depth, and an invalid graph there says nothing of the factory.
                if not (case['shifted'] and case['expected'] == 'invalid'):
                    cases.append(case)
            if len(cases) == samples:
                break
        records.append({'candidates': candidates_of(*space), 'cases': cases})
    return records


def differences(expected: Any, found: Any) -> list[str]:
    """The aspects in which two results of `behaviour` differ."""
    if isinstance(expected, str) or isinstance(found, str):
        return [] if expected == found else ['validity']
    outputs = (torch.tensor(each['outputs']) for each in (expected, found))
    agrees = {
        'keys': expected['keys'] == found['keys'],
        'outputs': torch.allclose(*outputs, rtol=1e-4, atol=1e-5, equal_nan=True),
        # NNI passes over the weights of some nested choices, so only those that it loads can be compared.
        'inherited weights': expected['inherited weights'].items() <= found['inherited weights'].items(),
    }
    return [aspect for aspect, same in agrees.items() if not same]


def compare(records: list[dict[str, Any]]) -> Counter[str]:
    """Check this package against NNI's records, printing each difference."""
    from retiarii_py import compat
    from retiarii_py.mutators import extract_mutation_from_pt_module

    compat.install()
    from nni_spaces import Space

    counts: Counter[str] = Counter()
    for seed, record in enumerate(records):
        model, mutators = extract_mutation_from_pt_module(Space(seed))
        theirs, ours = record['candidates'], candidates_of(model, mutators)
        faults = [f'the label {label}' for label in {**theirs, **ours} if theirs.get(label) != ours.get(label)]
        for case in record['cases']:
            sample, expected = case['sample'], case['expected']
            faults += differences(expected, behaviour(seed, sample))
            if expected != 'invalid':
                used = model.space.mutate(sample)[0]
                faults += [f'{each}, without unused labels' for each in differences(expected, behaviour(seed, used))]
            counts.update({'samples': 1, 'invalid': expected == 'invalid', 'shifted': case['shifted']})
        counts.update({'labels': len(theirs), 'differences': len(faults)})
        for fault in dict.fromkeys(faults):
            print(f'Space({seed}) differs in {fault}')
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--spaces', type=int, default=100)
    parser.add_argument('--samples', type=int, default=5, help='for each space')
    parser.add_argument('--observe', type=Path, help=argparse.SUPPRESS)
    add_nni2_argument(parser)
    args = parser.parse_args()
    if args.observe:
        warnings.simplefilter('ignore')
        logging.disable(logging.INFO)
        args.observe.write_text(json.dumps(observe_nni(args.spaces, args.samples)))
        return 0
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, 'nni.json')
        subprocess.run([nni2_python(args.nni2), __file__, *sys.argv[1:], '--observe', file], check=True)
        counts = compare(json.loads(file.read_text()))
    print(f'{args.spaces} spaces, {counts["labels"]} labels, {counts["samples"]} samples ({counts["invalid"]} invalid)')
    print(f'Differences: {counts["differences"]}')
    print(f'Samples for which NNI shifts the labels after a factory Repeat: {counts["shifted"]}')
    return 1 if counts['differences'] else 0


if __name__ == '__main__':
    sys.exit(main())
