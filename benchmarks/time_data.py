"""The measurements that the time model is fitted to and tested on, each with the operators that were measured.

    python benchmarks/time_data.py [--data DIR] [--cache DIR] [TABLE ...]

Run alone, it only fills the cache of recorded networks. Needs timm and transformers. The measurements are from
huggingface/pytorch-image-models and ai-dynamo/aiconfigurator (Apache-2.0), sitar-lab/NeuSight and HayeonLee/HELP (MIT).
"""

from __future__ import annotations

import argparse
import csv
import dataclasses
import functools
import json
import math
import pickle
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from retiarii_py._util.state import patched
from retiarii_py.profiler import UnsupportedOperation, on_meta, profile
from retiarii_py.profiler.cuda import attention
from retiarii_py.profiler.recording.log import Call, Operand, Operator, Phase

DATA = Path(__file__).resolve().parents[2] / 'shared' / 'data'
CACHE = Path(tempfile.gettempdir()) / 'retiarii-time-recordings'
MODELS_PER_FAMILY = 5
TRAINED_PER_FAMILY = 2
CELLS = 120
# A network is recorded once, at a prime batch size. The sizes that are multiples of it are then scaled to any other.
PRIME = 1021
EDGES = ('e01', 'e02', 'e12', 'e03', 'e13', 'e23')
GPUS = {
    'rtx3090': 'RTX 3090',
    'rtx4090': 'RTX 4090',
    'rtx5090': 'RTX 5090',
    'rtxpro6000maxq': 'RTX PRO 6000 Max-Q',
    '1080ti': 'GTX 1080 Ti',
    '2080ti': 'RTX 2080 Ti',
    'titan_rtx': 'Titan RTX',
    'titanx': 'Titan X',
    'titanxp': 'Titan Xp',
}


@dataclass
class Row:
    """One measurement. `group` is what a test leaves out together, and `columns` is the table's own row."""

    table: str
    gpu: str
    group: str
    seconds: float
    operators: list[Operator]
    columns: dict[str, str] = field(default_factory=dict)


def read(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


class Recordings:
    """The operators of networks, kept in `folder`. Unless `complete`, those that it lacks are left out."""

    def __init__(self, folder: Path, complete: bool = True) -> None:
        self.folder = folder
        self.complete = complete
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str, record: Callable[[], list[Operator]]) -> list[Operator]:
        path = self.folder / f'{name}.pickle'
        if path.exists():
            return pickle.loads(path.read_bytes())
        if not self.complete:
            return []
        try:
            operators = record()
        except (UnsupportedOperation, RuntimeError, AssertionError) as error:
            print(f'left out {name}: {error!s:.200}', file=sys.stderr)
            operators = []
        path.write_bytes(pickle.dumps(operators))
        return operators


def operators_of(model: nn.Module, inputs: object, **keywords: object) -> list[Operator]:
    return profile(model, inputs, optimizer='sgd', **keywords).timing.operators


def at_batch(operators: list[Operator], batch: int) -> list[Operator]:
    """What was recorded at the batch size `PRIME`, at another."""

    def scaled(value: object) -> object:
        if type(value) is int:
            return value // PRIME * batch if value % PRIME == 0 else value
        if type(value) is Operand:
            return Operand(scaled(value.shape), scaled(value.strides), value.dtype, value.itemsize)
        return tuple(map(scaled, value)) if type(value) is tuple else value

    @functools.cache
    def scaled_call(call: Call) -> Call:
        return Call(call.name, scaled(call.args), scaled(call.results), scaled(call.flops), call.tf32)

    return [
        Operator(op.name, op.phase, op.module, scaled(op.flops), op.start, op.call and scaled_call(op.call), op.views)
        for op in operators
    ]


# ---- timm ----


def timm_protocol(row: dict[str, str], table: str) -> tuple[str, ...]:
    """How a row was run. The command lines were not published, but the tables show two of the script's options.

    'reparam': the parameter counts under torch 2.9 are those of folded branches.
    'fastnorm': norms stay in half precision. ResNet-50 with group norm takes 1.1 to 1.2 times as long as with batch
        norm, but 2.2 times on the RTX 5090, which alone ran without it.
    'halfmath' and 'unfused' stand for older versions: unfused attention in half precision, and no fused attention.
    """
    if table == 'timm-training':
        return ('unfused',)
    if table == 'timm-defaults':
        return ()
    if row['torch'] == '2.4.0':
        return ('fastnorm', 'halfmath')
    return ('reparam',) if row['gpu'] == 'rtx5090' else ('fastnorm', 'reparam')


def record_timm(row: dict[str, str], protocol: tuple[str, ...], training: bool) -> list[Operator]:
    model = timm_model(row['model'], protocol)
    found = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    if not math.isclose(found, float(row['mparams']), rel_tol=0.002, abs_tol=0.011):
        raise RuntimeError(f'it has {found:.2f}M parameters, and the table {row["mparams"]}M')
    size = int(row['img_size'])
    layout = torch.channels_last if row['layout'] == 'nhwc' else torch.contiguous_format
    images = torch.empty(PRIME, 3, size, size, device='meta', memory_format=layout)
    labels = torch.empty(PRIME, dtype=torch.int64, device='meta')
    loss = functools.partial(F.cross_entropy, target=labels) if training else None
    model.to(memory_format=layout)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp('halfmath' in protocol)
    with patched([(attention, 'FUSES_UNBATCHED', False)]):  # the tables' versions of torch did not
        return operators_of(model, images, loss=loss, precision='fp16', gpu='RTX 3090', training=training)


@functools.lru_cache(maxsize=1)
def timm_model(name: str, protocol: tuple[str, ...]) -> nn.Module:
    import timm.utils

    timm.layers.set_fused_attn('unfused' not in protocol)
    with on_meta():
        model = timm.create_model(name)
        for module in model.modules():
            if hasattr(module, '_fast_norm'):  # set afterwards, since some constructors run a forward pass
                module._fast_norm = 'fastnorm' in protocol
        return timm.utils.reparameterize_model(model.eval(), inplace=True) if 'reparam' in protocol else model


def timm_families(names: set[str], count: int) -> dict[str, str]:
    """The family of each of `count` random models from every family, which is a source file of timm.

    The first model of every family comes before the second of any.
    """
    import timm

    members = defaultdict(list)
    for name in sorted(names):
        if timm.is_model(name) and not name.startswith('test_'):
            members[timm.model_entrypoint(name).__module__.rpartition('.')[2]].append(name)
    for family, models in members.items():
        random.Random(family).shuffle(models)
    return {models[i]: family for i in range(count) for family, models in members.items() if i < len(models)}


def timm_rows(data: Path, recordings: Recordings, table: str) -> Iterator[Row]:
    """The table 'timm-defaults' has the measurements of 'timm', but the models as timm builds them by default."""
    training = table == 'timm-training'
    by_model = defaultdict(list)
    for row in read(data / 'timm' / ('training.csv' if training else 'inference.csv')):
        by_model[row['model']].append(row)
    for name, family in timm_families(set(by_model), TRAINED_PER_FAMILY if training else MODELS_PER_FAMILY).items():
        size = random.Random(name).choice(sorted({row['img_size'] for row in by_model[name]}))
        scaled = {}
        for row in sorted(by_model[name], key=lambda row: (row['torch'], row['layout'])):
            if row['img_size'] != size:
                continue
            protocol = timm_protocol(row, table)
            key = (row['layout'], row['batch'], row['mparams'], protocol)
            if key not in scaled:
                record = functools.partial(record_timm, row, protocol, training)
                operators = recordings.get('-'.join([name, size, row['layout'], row['mparams'], *protocol]), record)
                scaled[key] = at_batch(operators, int(row['batch']))
            if scaled[key]:
                yield Row(table, GPUS[row['gpu']], family, float(row['step_ms']) / 1000, scaled[key], row)


# ---- NeuSight ----


def record_transformer(config: dict[str, object], row: dict[str, str]) -> list[Operator]:
    import transformers

    training = row['mode'] == 'train'
    factory = transformers.AutoModelForCausalLM
    if config['model_type'] == 'bert':
        factory = transformers.AutoModelForPreTraining if training else transformers.AutoModelForSequenceClassification
    with on_meta():
        model = factory.from_config(transformers.AutoConfig.for_model(**config), attn_implementation='eager')
    tokens = torch.ones(int(row['batch']), int(row['seq']), dtype=torch.int64)

    def loss(output: object) -> torch.Tensor:
        return F.cross_entropy(output[0].flatten(0, 1), tokens.flatten())

    operators = operators_of(model, {'input_ids': tokens}, loss=loss if training else None, training=training)
    return [op for op in operators if op.phase in (Phase.FORWARD, Phase.BACKWARD)]  # only these were timed


def step_rows(data: Path, recordings: Recordings) -> Iterator[Row]:
    configs = json.loads((data / 'neusight' / 'models.json').read_text())
    for row in read(data / 'neusight' / 'steps.csv'):
        name = 'neusight-{model}-{mode}-{seq}-{batch}'.format(**row)
        if operators := recordings.get(name, functools.partial(record_transformer, configs[row['model']], row)):
            yield Row('neusight-steps', row['gpu'], row['model'], float(row['total_ms']) / 1000, operators, row)


def operand(*shape: int, dtype: str = 'float32') -> Operand:
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return Operand(shape, strides, dtype, 4 if dtype == 'float32' else 2)


def kernel_row(table: str, row: dict[str, str], call: Call) -> Row:
    operator = Operator(call.name, Phase.FORWARD, '', call.flops, 0, call)
    return Row(table, row['gpu'], row.get('split', 'train'), float(row['ms']) / 1000, [operator], row)


def product_rows(data: Path) -> Iterator[Row]:
    for row in read(data / 'neusight' / 'ops_matmul.csv'):
        b, m, n, k = (int(row[name]) for name in 'bmnk')
        if row['op'] == 'bmm':
            call = Call('aten.bmm', (operand(b, m, n), operand(b, n, k)), (operand(b, m, k),))
        else:
            call = Call('aten.addmm', (operand(k), operand(b * m, n), operand(n, k)), (operand(b * m, k),))
        yield kernel_row('neusight-products', row, dataclasses.replace(call, flops=2 * b * m * n * k))


def vector_rows(data: Path) -> Iterator[Row]:
    names = {
        'ln': 'native_layer_norm',
        'softmax': '_softmax',
        'addu': 'add',
        'mulu': 'mul',
        'divu': 'div',
        'powu': 'pow',
    }
    for row in read(data / 'neusight' / 'ops_vector.csv'):
        x = operand(int(row['rows']), int(row['cols']))
        rest = {**dict.fromkeys(('add', 'mul', 'div', 'pow'), (x,)), 'softmax': (-1, False), 'ln': (x.shape[1:],)}
        call = Call(f'aten.{names.get(row["op"], row["op"])}', (x, *rest.get(row['op'], ())), (x,))
        yield kernel_row('neusight-vectors', row, call)


def convolution_rows(data: Path) -> Iterator[Row]:
    for row in read(data / 'neusight' / 'ops_conv.csv'):
        names = ('batch', 'c_in', 'c_out', 'kernel', 'size', 'stride', 'padding')
        batch, inputs, outputs, kernel, size, stride, padding = (int(row[name]) for name in names)
        side = (size + 2 * padding - kernel) // stride + 1
        weight = operand(outputs, inputs, kernel, kernel)
        settings = ((stride, stride), (padding, padding), (1, 1), False, (0, 0), 1)
        args = (operand(batch, inputs, size, size), weight, None, *settings)
        flops = 2 * batch * side * side * weight.numel
        call = Call('aten.convolution', args, (operand(batch, outputs, side, side),), flops)
        yield kernel_row('neusight-convolutions', row, call)


def bf16_rows(data: Path) -> Iterator[Row]:
    names = {row['gpu']: row['name'] for row in read(data / 'bf16-kernels' / 'gpus.csv')}
    matrix = functools.partial(operand, dtype='bfloat16')
    for row in read(data / 'bf16-kernels' / 'linear.csv'):
        m, n, k = (int(row[name]) for name in 'mnk')
        call = Call('aten.mm', (matrix(m, k), matrix(k, n)), (matrix(m, n),), 2 * m * n * k)
        yield kernel_row('bf16-products', {**row, 'gpu': names[row['gpu']]}, call)


# ---- NAS-Bench-201 ----


def relu_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), convolution, nn.BatchNorm2d(outputs))


class Zero(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 0.0


class Cell(nn.Module):
    def __init__(self, choices: dict[str, str], width: int) -> None:
        super().__init__()
        options = {
            'none': Zero,
            'skip': nn.Identity,
            'conv1': lambda: relu_convolution(width, width, 1),
            'conv3': lambda: relu_convolution(width, width, 3),
            'pool': lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        }
        self.edges = nn.ModuleDict({edge: options[choices[edge]]() for edge in EDGES})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        nodes = [x]
        for target in range(1, 4):
            nodes.append(sum(self.edges[f'e{source}{target}'](node) for source, node in enumerate(nodes)))
        return nodes[-1]


class Reduction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(relu_convolution(width // 2, width, 3, 2), relu_convolution(width, width, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(width // 2, width, 1, bias=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


def record_cell(row: dict[str, str]) -> list[Operator]:
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)]
    for width in (16, 32, 64):
        if width > 16:
            layers.append(Reduction(width))
        layers += [Cell(row, width) for _ in range(5)]
    model = nn.Sequential(
        *layers, nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )
    return operators_of(model, torch.empty(PRIME, 3, 32, 32, device='meta'), gpu='Titan RTX', training=False)


def cell_rows(data: Path, recordings: Recordings) -> Iterator[Row]:
    """The table's cells are in random order. The first third of those taken is for the fit."""
    for index, row in enumerate(read(data / 'nb201-latency' / 'latency.csv')[:CELLS]):
        name = '-'.join(['nb201', *(row[edge] for edge in EDGES)])
        operators = recordings.get(name, functools.partial(record_cell, row))
        scaled = {batch: at_batch(operators, int(batch)) for batch in ('1', '32', '256')}
        for column in [column for column in row if column not in EDGES and operators]:
            gpu, _, batch = column.rpartition('_')
            group = 'train' if index < CELLS // 3 else 'test'
            yield Row('nb201', GPUS[gpu], group, float(row[column]) / 1000, scaled[batch], {'batch': batch})


TABLES: dict[str, Callable[[Path, Recordings], Iterator[Row]]] = {
    'neusight-steps': step_rows,
    'nb201': cell_rows,
    **{table: functools.partial(timm_rows, table=table) for table in ('timm', 'timm-defaults', 'timm-training')},
    'neusight-products': lambda data, _: product_rows(data),
    'neusight-vectors': lambda data, _: vector_rows(data),
    'neusight-convolutions': lambda data, _: convolution_rows(data),
    'bf16-products': lambda data, _: bf16_rows(data),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--data', type=Path, default=DATA, help='the folder that has the tables')
    parser.add_argument('--cache', type=Path, default=CACHE, help='where recorded networks are kept')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('tables', nargs='*', default=list(TABLES), metavar='TABLE', help=', '.join(TABLES))
    add_arguments(parser)
    args = parser.parse_args()
    for table in args.tables:
        print(table, sum(1 for _ in TABLES[table](args.data, Recordings(args.cache))), 'rows', flush=True)


if __name__ == '__main__':
    main()
