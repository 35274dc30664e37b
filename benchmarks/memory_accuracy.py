"""Predicted memory against measurements from an NVIDIA L40S, beside a plain count of tensor bytes.

    python benchmarks/memory_accuracy.py [--data DIR] [--limits] [--rows] [--only NAME ...]

Needs torchvision and transformers. The measurements are from github.com/kurekj/peakcast (MIT).
"""

from __future__ import annotations

import argparse
import csv
import functools
import statistics
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F

from retiarii_py.profiler import Profile, on_meta, profile

DATA = Path(__file__).resolve().parents[2] / 'shared' / 'data' / 'l40s'
COUNTERS = ('allocated', 'reserved')
LANGUAGE_MODELS = {
    'hf_albert_base': (
        'AlbertForSequenceClassification',
        {
            'vocab_size': 30000,
            'hidden_size': 768,
            'num_attention_heads': 12,
            'intermediate_size': 3072,
            'max_position_embeddings': 2048,
        },
    ),
    'hf_gpt2_medium': ('GPT2LMHeadModel', {'n_positions': 2048, 'n_embd': 1024, 'n_layer': 24, 'n_head': 16}),
    'hf_llama_m': (
        'LlamaForCausalLM',
        {
            'vocab_size': 32000,
            'hidden_size': 768,
            'intermediate_size': 2048,
            'num_hidden_layers': 12,
            'num_attention_heads': 12,
        },
    ),
    'hf_t5_large': (
        'T5ForConditionalGeneration',
        {
            'vocab_size': 32128,
            'decoder_start_token_id': 0,
            'd_model': 1024,
            'd_ff': 4096,
            'num_layers': 24,
            'num_heads': 16,
        },
    ),
}


@functools.cache
def build(name: str) -> torch.nn.Module:
    """The model that the measurements call `name`."""
    if name in LANGUAGE_MODELS:
        import transformers

        transformers.logging.set_verbosity_error()
        kind, config = LANGUAGE_MODELS[name]
        model_class = getattr(transformers, kind)
        with on_meta():
            return model_class(model_class.config_class(**config))
    import torchvision

    with on_meta():
        return torchvision.models.get_model(name, **({'weights_backbone': None} if name.startswith('fcn') else {}))


def predict(row: dict[str, str], batch: int) -> Profile:
    """The step of one measured row."""
    name, axis = row['model'], int(row['axis'])
    settings = {'optimizer': row['optimizer'], 'precision': 'fp16' if row['amp'] == '1' else 'fp32', 'gpu': 'L40S'}
    if name in LANGUAGE_MODELS:
        inputs = {key: torch.ones(batch, axis, dtype=torch.long) for key in ('input_ids', 'attention_mask', 'labels')}
        if 'Classification' in LANGUAGE_MODELS[name][0]:
            inputs['labels'] = torch.ones(batch, dtype=torch.long)
        return profile(build(name), inputs, **settings)
    dense = name.startswith('fcn')
    labels = torch.empty((batch, axis, axis) if dense else batch, dtype=torch.long, device='meta')
    images = torch.empty(batch, 3, axis, axis, device='meta')
    return profile(build(name), images, loss=lambda y: F.cross_entropy(y['out'] if dense else y, labels), **settings)


def family(name: str) -> str:
    """The row of the report that a model counts toward."""
    if name in LANGUAGE_MODELS:
        return 'language models'
    if name.startswith(('vit', 'swin')):
        return 'vision transformers'
    return 'depthwise CNNs' if name.startswith(('mobilenet', 'efficientnet', 'convnext')) else 'dense CNNs'


def spread(errors: list[float]) -> tuple[float, float]:
    """The median and the 95th percentile of the absolute errors."""
    sizes = [abs(error) for error in errors]
    return statistics.median(sizes), statistics.quantiles(sizes, n=20, method='inclusive')[-1]


def read(path: Path, only: list[str]) -> list[dict[str, str]]:
    """The rows of a file, for the models in `only` if any are named."""
    with path.open(newline='') as file:
        return [row for row in csv.DictReader(file) if not only or row['model'] in only]


def report_peaks(rows: list[dict[str, str]], verbose: bool) -> dict[str, tuple[float, float]]:
    """Print the error by family and precision. Returns each counter's median and 95th percentile over all rows."""
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        predicted = predict(row, int(row['batch']))
        tensor_bytes = sum(size for kind, size in predicted.breakdown.items() if kind != 'allocator slack')
        found = {
            'allocated': predicted.peak_allocated / int(row['peak_alloc']) - 1,
            'reserved': predicted.peak_reserved / int(row['peak_reserved']) - 1,
            'bytes as reserved': tensor_bytes / int(row['peak_reserved']) - 1,
        }
        for group in (family(row['model']), 'mixed precision' if row['amp'] == '1' else 'full precision', 'all'):
            for counter, error in found.items():
                errors[group][counter].append(error)
        if verbose:
            case = f'{row["model"]:18}{row["optimizer"]:6} amp={row["amp"]} {row["axis"]:>5} x{row["batch"]:<4}'
            print(case, *(f'{counter} {found[counter]:+7.2%}' for counter in COUNTERS))
    print(f'{"median / 95th percentile":26}{"rows":>5}', *(f'{counter:>18}' for counter in errors['all']))
    for group in sorted(errors, key=lambda group: (group == 'all', 'precision' in group, group)):
        cells = ['{:.2%} / {:.2%}'.format(*spread(values)).rjust(18) for values in errors[group].values()]
        print(f'{group:26}{len(errors[group]["reserved"]):5}', *cells)
    return {counter: spread(errors['all'][counter]) for counter in COUNTERS}


def report_limits(rows: list[dict[str, str]], verbose: bool) -> None:
    """Print how often `fits` agrees with a capped GPU: at the measured edge, and 5% to either side of it."""
    counts: dict[str, int] = defaultdict(int)
    for row in rows:
        trained, failed, cap = int(row['largest_ok']), int(row['smallest_oom']), int(row['cap_bytes'])
        accepts, refuses = predict(row, trained).fits(cap), not predict(row, failed).fits(cap)
        verdicts = {
            'accepts the largest batch that trained': accepts,
            'accepts one 5% smaller': accepts or predict(row, int(trained * 0.95)).fits(cap),
            'refuses the smallest that ran out of memory': refuses,
            'refuses one 5% larger': refuses or not predict(row, -int(-failed * 1.05 // 1)).fits(cap),
        }
        for verdict, holds in verdicts.items():
            counts[verdict] += holds
        if verbose:
            print(f'{row["model"]:18} amp={row["amp"]} {cap >> 30:3} GiB', *verdicts.values())
    for verdict, count in counts.items():
        print(f'fits {verdict}: {count} of {len(rows)}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--data', type=Path, default=DATA, help='the folder with peaks.csv and limits.csv')
    parser.add_argument('--limits', action='store_true', help='check fits() against runs under a cap instead')
    parser.add_argument('--rows', action='store_true', help='print every row')
    parser.add_argument('--only', nargs='+', default=[], metavar='NAME', help='only these models')
    args = parser.parse_args()
    if not (args.data / 'peaks.csv').exists():
        parser.error(f'no measurements in {args.data}: pass --data')
    if args.limits:
        report_limits(read(args.data / 'limits.csv', args.only), args.rows)
    else:
        report_peaks(read(args.data / 'peaks.csv', args.only), args.rows)


if __name__ == '__main__':
    main()
