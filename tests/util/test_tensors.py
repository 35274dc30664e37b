import logging
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch import nn

from retiarii_py._util.tensors import map_tensors, tensors_in

Pair = namedtuple('Pair', 'first second')


class Plain:
    def __init__(self, held):
        self.held = held


class Slotted:
    __slots__ = ('held', 'unset')

    def __init__(self, held):
        self.held = held


@dataclass(frozen=True, slots=True)
class Frozen:
    held: object


class Wrapper(MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def numbers(value, **keywords):
    return [tensor.item() for tensor in tensors_in(value, **keywords)]


@pytest.mark.parametrize(
    'hold',
    [
        lambda x: (x, 'text'),
        lambda x: [None, x],
        lambda x: Pair(1, x),
        lambda x: OrderedDict(x=x),
        lambda x: UserDict(x=x),
        lambda x: Wrapper(x=x),
        Plain,
        Slotted,
        Frozen,
        lambda x: Frozen([Plain({'x': Slotted(x)})]),
    ],
)
def test_the_holder_is_copied_and_the_original_is_unchanged(hold):
    original = hold(torch.tensor(1))
    mapped = map_tensors(lambda tensor: tensor + 1, original)
    assert type(mapped) is type(original)
    assert (numbers(original), numbers(mapped)) == ([1], [2])


def test_both_functions_visit_in_one_order():
    shared = [torch.tensor(0)]
    value = (shared, Plain(torch.tensor(1)), MappingProxyType({'x': torch.tensor(2)}), shared, shared[0])
    visited = []
    mapped = map_tensors(lambda tensor: visited.append(tensor.item()), value)
    assert visited == numbers(value) == [0, 1, 2, 0]
    assert mapped[0] is mapped[3]


def test_a_packed_sequence_keeps_its_batch_sizes():
    packed = nn.utils.rnn.pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    mapped = map_tensors(lambda tensor: tensor.to('meta'), packed)
    assert mapped.batch_sizes is packed.batch_sizes
    assert [tensor.is_meta for tensor in tensors_in(mapped)] == [True] * 3


def test_objects_that_all_refer_to_each_other_are_entered_once():
    group = []
    group += [Plain([torch.tensor(index), group]) for index in range(200)]
    mapped = map_tensors(lambda tensor: -tensor, group)
    assert numbers(mapped) == [-index for index in range(200)]
    assert mapped[7].held[1] is mapped


def test_a_long_chain_does_not_overflow_the_stack():
    chain = None
    for _ in range(5000):
        chain = Plain(chain)
    assert numbers(map_tensors(torch.clone, [torch.tensor(1), chain])) == [1]


def test_what_a_copy_cannot_stand_for_is_passed_on():
    kept = [nn.Linear(1, 1), Plain, Frozen, len, torch, object(), torch.Size([2])]
    assert all(new is old for new, old in zip(map_tensors(torch.clone, kept), kept, strict=True))
    assert tensors_in(kept) == []


def test_an_object_with_a_finalizer_is_copied_and_the_copy_releases_nothing():
    released = []

    class Handle(Plain):
        def __del__(self):
            released.append(1)

    handle = Handle(torch.tensor(1))
    duplicate = map_tensors(torch.neg, map_tensors(lambda tensor: tensor + 1, handle))
    assert isinstance(duplicate, Handle)
    assert numbers([handle, duplicate]) == [1, -2]
    del duplicate
    assert not released


def test_an_object_whose_copy_is_itself_is_not_written_to():
    logger = logging.getLogger('test_tensors')
    handlers = logger.handlers
    map_tensors(torch.clone, logger)
    assert logger.handlers is handlers


def test_the_three_ways_with_plain_objects():
    empty, full = Plain([]), Plain(torch.tensor(1))

    def copied(objects):
        mapped = map_tensors(torch.clone, Frozen([empty, full]), objects=objects).held
        return mapped[0] is not empty, mapped[1] is not full

    assert copied('copy') == (True, True)
    assert copied('copy_if_needed') == (False, True)
    assert copied('skip') == (False, False)
    assert numbers([full, Frozen(torch.tensor(2))], objects=False) == [2]


def test_another_class_as_the_leaf():
    assert map_tensors(lambda slot: slot.held, {'x': [Plain(3)]}, leaf=Plain) == {'x': [3]}


def test_a_frozen_mapping_without_tensors_keeps_its_class():
    config = MappingProxyType({'scale': 2})
    assert map_tensors(torch.clone, [config])[0] is config
