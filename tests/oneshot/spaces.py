"""Spaces that between them hold everything a supernet covers. `SPACES` gives each with the shape of its input."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import retiarii_py.nn as nn
from retiarii_py import model_wrapper, trace


@model_wrapper
class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        width, kernel = nn.ValueChoice([4, 8, 6], label='width'), nn.ValueChoice([1, 3, 5], label='kernel')
        dilation = nn.ValueChoice([1, 2], label='dilation')
        self.stem = nn.Sequential(nn.Conv2d(1, width, kernel, padding=kernel // 2), nn.BatchNorm2d(width))

        def block(index):
            inner = width * nn.ValueChoice([1, 2])
            inverted = nn.Sequential(
                nn.Conv2d(width, inner, 1),
                nn.BatchNorm2d(inner, affine=False),
                nn.Conv2d(inner, inner, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=inner),
                nn.GroupNorm(2, inner),
                nn.ConvTranspose2d(inner, width, 3, padding=1, bias=nn.ValueChoice([False, True])),
            )
            in_place = nn.Sequential(nn.ReLU(inplace=True), nn.AvgPool2d(3, 1, 1))
            return nn.LayerChoice({'in place': in_place, 'inverted': inverted, 'skip': nn.Identity()})

        self.body = nn.Repeat(block, (0, 2), label='depth')
        self.head = nn.Linear(width * 36, 3)

    def forward(self, x):
        return self.head(self.body(self.stem(x)).flatten(1))


@model_wrapper
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([8, 16], label='width')
        self.embed = nn.Linear(4, width)
        self.attention = nn.MultiheadAttention(width, nn.ValueChoice([1, 2, 4], label='heads'), batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, nn.ValueChoice([8, 12]), dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.embed(x)
        return self.head(self.encoder(self.norm(x + self.attention(x, x, x)[0])).mean(1))


@model_wrapper
class Wiring(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.one = nn.InputChoice(3, label='one')
        self.two = nn.InputChoice(3, 2, 'mean', label='two')
        self.some = nn.InputChoice(3, None, label='some')
        self.shared = nn.Repeat(nn.LayerChoice([nn.Linear(4, 4), nn.Tanh()], label='shared'), 2)
        self.edges = nn.NasBench201Cell([nn.Linear, lambda a, b: nn.Identity()], 4, 4, 3, label='edges')
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        xs = [branch(x) for branch in self.branches]
        some = self.some(xs)
        return self.head(self.edges(self.shared(self.one(xs) + self.two(xs) + (0 if some is None else some))))


def _stride(source):
    return 2 if source is None or source < 2 else 1


@model_wrapper
class Reduction(nn.Module):
    """A DARTS reduction cell: only the edges from its inputs have a stride."""

    def __init__(self, merge_op='all'):
        super().__init__()
        operations = {
            'conv': lambda node, op, source: nn.Conv2d(2, 2, 3, _stride(source), 1, bias=nn.ValueChoice([True, False])),
            'pool': lambda node, op, source: nn.AvgPool2d(3, _stride(source), 1),
        }
        self.stems = nn.ModuleList(nn.Conv2d(1, 2, 1) for _ in range(2))
        self.cell = nn.Cell(operations, 2, 2, 2, merge_op, label='cell')
        width = 2 * len(self.cell.output_node_indices)
        self.head = nn.Sequential(nn.BatchNorm2d(width), nn.Flatten(), nn.Linear(width * 9, nn.ValueChoice([3])))

    def forward(self, x):
        return self.head(self.cell([stem(x) for stem in self.stems]))


class Scaled(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return super().forward(x) * self.scale


@trace
class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 4))

    def forward(self, x):
        return self.layers(x)


@model_wrapper
class OwnLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = nn.ValueChoice([3, 7], label='width')
        self.block = Block(nn.ValueChoice([2, 5], label='hidden'))
        self.scaled = Scaled(4, self.width)
        self.head = nn.Linear(self.width, 3)

    def forward(self, x):
        return self.head(self.scaled(self.block(x)).view(-1, self.width).view(-1, self.head.in_features))


@model_wrapper
class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LayerChoice([nn.Linear(4, 3), nn.Linear(4, 9), nn.Linear(4, 5)], label='first')
        self.parts = nn.InputChoice(2, None, 'concat', label='parts')
        self.head = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    def forward(self, x):
        return self.head(self.parts([self.first(x), x]))


MIXABLE = {
    'convolutions': (Convolutions, (1, 6, 6)),
    'attention': (Attention, (5, 4)),
    'wiring': (Wiring, (4,)),
    'reduction': (Reduction, (1, 6, 6)),
    'own layers': (OwnLayers, (4,)),
}
SPACES = {**MIXABLE, 'loose ends': (lambda: Reduction('loose_end'), (1, 6, 6))}


def loaders(shape, rows=48, batch_size=16):
    """Random inputs of a shape, in three classes."""
    x = torch.randn(2, rows, *shape, generator=torch.Generator().manual_seed(0))
    train, val = (TensorDataset(half, half.flatten(1)[:, :3].argmax(1)) for half in x)
    return {'train_dataloaders': DataLoader(train, batch_size, True), 'val_dataloaders': DataLoader(val, batch_size)}


def space_of(build):
    """A space that is the module `build()`."""

    @model_wrapper
    class Space(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = build()

        def forward(self, x):
            return self.layers(x)

    return Space()
