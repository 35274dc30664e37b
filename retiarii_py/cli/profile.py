"""`retiarii profile`: the GPU memory and time of a model's step, and the largest batch that fits a limit."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import SampleError
from ..units import format_bytes, format_seconds
from .arguments import (
    OPTIMIZERS,
    PRECISIONS,
    Subparsers,
    UsageError,
    add_input,
    fail,
    make_inputs,
    parse_size,
    positive,
)

if TYPE_CHECKING:
    import torch

    from ..profiler import Profile

_JSON_FIELDS = (
    *('peak_allocated', 'peak_reserved', 'params', 'flops', 'step_flops', 'breakdown', 'notes'),
    *('step_time', 'step_time_range', 'time_by_phase', 'time_by_bound', 'time_notes'),
)
_CONTEXT_BYTES = 512 * 2**20  # what CUDA takes of a GPU's memory, outside the allocator


def _keyword(text: str) -> tuple[str, object]:
    """An argument `NAME=VALUE`. A value that is no Python literal is a string."""
    name, equals, value = text.partition('=')
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f'{text!r} is not NAME=VALUE')
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        'profile',
        help="predict a model's GPU memory and time, without a GPU",
        description=__doc__,
        epilog='For a whole training script: retiarii profile [--gpu GPU] [--limit SIZE] [--ranks N] SCRIPT.py [ARGS]',
    )
    parser.add_argument(
        'model', metavar='MODULE:NAME', help='a model, or a class or function that makes one; MODULE may be a .py file'
    )
    add_input(
        parser,
        required=True,
        help='an argument of forward, such as 32x3x224x224 or input_ids=8x512:int64; repeat it for more',
    )
    parser.add_argument(
        '--arg', type=_keyword, action='append', default=[], metavar='NAME=VALUE', help='a constructor argument'
    )
    parser.add_argument(
        '--sample', type=Path, metavar='FILE', help='for a search space: the JSON that `retiarii best` prints'
    )
    parser.add_argument('--optimizer', choices=OPTIMIZERS, default='adam', help='default: adam')
    parser.add_argument('--precision', choices=PRECISIONS, default='fp32', help='default: fp32')
    parser.add_argument(
        '--gpu', help='a name such as A100, or several to compare: T4,A100; default: the local GPU, else L40S'
    )
    parser.add_argument('--inference', action='store_true', help='a forward pass in eval mode, without gradients')
    parser.add_argument(
        '--limit',
        '--memory-limit',
        type=parse_size,
        metavar='SIZE',
        help='also find the largest batch within, say, 8GiB',
    )
    parser.add_argument('--depth', type=positive, help='how many levels of modules the table shows')
    parser.add_argument('--json', action='store_true', help='print the figures as JSON')
    parser.set_defaults(run=_run)


def _find(target: str) -> object:
    """What `module:name` or `path/file.py:name` names."""
    module, _, name = target.rpartition(':')
    if not (module and name):
        raise UsageError(f'{target!r} is not MODULE:NAME, such as torchvision.models:resnet50 or model.py:Net')
    folder = os.getcwd()
    if module.endswith('.py'):
        path = Path(module)
        if not path.is_file():
            raise UsageError(f'there is no file {module}')
        folder = str(path.resolve().parent)
        module = path.stem
    sys.path.insert(0, folder)
    try:
        found = pkgutil.resolve_name(f'{module}:')
    except ModuleNotFoundError as error:
        raise UsageError(f'cannot import {module}: {error}') from None
    for part in name.split('.'):
        if not hasattr(found, part):
            raise UsageError(f'{module} has no {name!r}')
        found = getattr(found, part)
    return found


def _build(args: argparse.Namespace) -> torch.nn.Module:
    import torch

    from ..profiler import on_meta
    from ..space.fixing import FixedArch, read_sample

    model = _find(args.model)
    if callable(model) and not isinstance(model, torch.nn.Module):
        if args.sample and not args.sample.is_file():
            raise UsageError(f'there is no file {args.sample}')
        with FixedArch(read_sample(args.sample) if args.sample else {}), on_meta():
            model = model(**dict(args.arg))
    elif args.arg or args.sample:
        raise UsageError(f'--arg and --sample need a class or a function, which {args.model} is not')
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f'{args.model} gives a {type(model).__name__}, not a torch.nn.Module')
    return model


def _gpus(names: str | None) -> list[str | None]:
    """The GPUs of `--gpu`, checked."""
    from ..profiler.cuda.gpus import find_gpu

    gpus: list[str | None] = [None] if names is None else [name.strip() for name in names.split(',')]
    try:
        for gpu in gpus:
            find_gpu(gpu)
    except ValueError as error:
        raise UsageError(error) from None
    return gpus


def _predict(
    args: argparse.Namespace, model: torch.nn.Module, gpu: str | None, limit: int | None
) -> tuple[Profile, dict[str, Any]]:
    """The profile on one GPU, and its figures as `--json` prints them."""
    from ..profiler import largest_batch, profile

    inputs = make_inputs(args.input)
    keywords = {'optimizer': args.optimizer, 'precision': args.precision, 'gpu': gpu, 'training': not args.inference}
    result = profile(model, inputs, **keywords)
    figures = {name: getattr(result, name) for name in _JSON_FIELDS}
    if limit:
        largest = largest_batch(model, inputs, limit, **keywords)
        figures.update(limit=limit, fits=result.fits(limit), largest_batch=largest)
    figures.update(by_module=result.by_module(args.depth), time_by_module=result.time_by_module(args.depth))
    return result, figures


def _report(args: argparse.Namespace) -> str:
    gpus = _gpus(args.gpu)
    model = _build(args)
    if len(gpus) > 1:
        return _compare(args, model, gpus)
    result, figures = _predict(args, model, gpus[0], args.limit)
    if args.json:
        return json.dumps(figures, indent=2)
    text = result.summary(args.depth)
    if args.limit:
        verdict = 'fits' if figures['fits'] else 'does not fit'
        largest = figures['largest_batch']
        text += f'\n\nBatch {args.input[0].shape[0]} {verdict} in {format_bytes(args.limit)}.'
        text += f' The largest batch that fits is {largest}.' if largest else ' No batch does.'
    return text


def _compare(args: argparse.Namespace, model: torch.nn.Module, names: list[str | None]) -> str:
    """A column for each GPU. Its limit is its own memory, or `--limit` if that is less."""
    from ..profiler.cuda.gpus import find_gpu
    from ..profiler.result import table_lines

    columns = {}
    for name in names:
        gpu = find_gpu(name)
        room = gpu.memory - _CONTEXT_BYTES
        _, columns[gpu.name] = _predict(args, model, name, min(room, args.limit or room))
    if args.json:
        return json.dumps(columns, indent=2)
    cells = [_cells(figures) for figures in columns.values()]
    rows = [['', *columns], *([label, *(column[label] for column in cells)] for label in cells[0])]
    step = 'Inference' if args.inference else 'Training step'
    lines = [f'{step} of {type(model).__name__} ({args.precision})', *table_lines(rows)]
    notes = dict.fromkeys(note for figures in columns.values() for note in (*figures['notes'], *figures['time_notes']))
    if notes:
        lines += ['', *(f'Approximate: {note}.' for note in notes)]
    return '\n'.join(lines)


def _cells(figures: dict[str, Any]) -> dict[str, str]:
    bounds = figures['time_by_bound']
    low, high = figures['step_time_range']
    return {
        'peak reserved': format_bytes(figures['peak_reserved']),
        'limit': format_bytes(figures['limit']),
        'fits': 'yes' if figures['fits'] else 'no',
        'largest batch': str(figures['largest_batch']),
        'step time': format_seconds(figures['step_time']),
        '  likely from': format_seconds(low),
        '  to': format_seconds(high),
        'bound by': max(bounds, key=bounds.get),
    }


def _run(args: argparse.Namespace) -> int:
    from .._util.caches import restored_caches
    from ..profiler import UnsupportedOperation

    try:
        # What the model prints stays out of the report, and what its constructor caches lasts until it has run.
        with contextlib.redirect_stdout(sys.stderr), restored_caches():
            report = _report(args)
    except (UsageError, UnsupportedOperation) as error:
        return fail(error)
    except SampleError as error:
        return fail(error if args.sample else f'{args.model} is a search space: choose a candidate with --sample FILE')
    except Exception as error:
        return fail(_with_users_frames(error))
    print(report)
    return 0


def _with_users_frames(error: Exception) -> str:
    """An error of the model's own, followed by its frames but not torch's or ours."""
    packages = [sys.modules[name] for name in ('torch', 'retiarii_py')]
    folders = tuple(os.path.dirname(package.__file__ or '') + os.sep for package in packages)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(folders)]
    return ''.join([*traceback.format_exception_only(error), *traceback.format_list(frames)]).rstrip()
