import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list

from retiarii_py._util.state import ModuleState, patched, preserved_random_state, python_draws


def draw():
    return random.random(), np.random.normal(), torch.rand(()).item()


def test_random_state_is_put_back_after_an_error():
    with pytest.raises(KeyError), preserved_random_state():
        inside = draw()
        raise KeyError
    assert draw() == inside


@pytest.mark.parametrize('use', [random.random, np.random.rand, np.random.normal])
def test_each_draw_is_noticed(use):
    for _ in range(2):  # the second normal number comes from NumPy's cache
        before = python_draws()
        assert python_draws() == before
        use()
        assert python_draws() != before


def test_patches_of_classes_are_undone():
    class Base:
        inherited = 1

    class Child(Base):
        own = staticmethod(abs)

    before = dict(vars(Child))
    with pytest.raises(KeyError), patched([(Child, name, 5) for name in ('inherited', 'own', 'own', 'new')]):
        assert (Child.inherited, Child.own, Child.new, Base.inherited) == (5, 5, 5, 1)
        raise KeyError
    assert vars(Child) == before


def test_patches_of_slots_and_layers_are_undone():
    class Slotted:
        __slots__ = ('value',)

    slotted, model = Slotted(), nn.Linear(1, 1)
    slotted.value, weight = 1, model.weight
    with patched([(slotted, 'value', 2), (model, 'weight', None), (model, 'forward', abs)]):
        assert (slotted.value, model.weight, model(-3)) == (2, None, 3)
    assert slotted.value == 1
    assert model.weight is weight
    assert 'forward' not in vars(model)


@pytest.mark.parametrize(
    'change',
    [
        lambda module: setattr(module, 'new', 1),
        lambda module: module.eval(),
        lambda module: module.register_buffer('buffer', torch.ones(1)),
        lambda module: module.history.append(2),
        lambda module: module.nested['rows'][0].add(2),
        lambda module: module.nested.update(columns=module.nested.pop('rows')),
        lambda module: module.counts.update('a'),
    ],
)
def test_a_change_to_a_module_is_noticed_and_undone(change):
    def build():
        module = nn.Identity()
        module.history, module.nested, module.counts = deque([1]), {'rows': [{1}]}, Counter('ab')
        module.fixed = immutable_list([1])
        return module

    module = build()
    state = ModuleState([nn.ReLU(), module])
    assert list(state.changed()) == []
    change(module)
    assert set(state.changed()) == {module}
    state.restore()
    assert vars(module) == vars(build())


def test_an_unchanged_container_is_not_written_to():
    module = nn.Identity()
    module.table = OrderedDict(first=1, second=2)
    reader = iter(module.table)  # it would raise after any write
    assert next(reader) == 'first'
    ModuleState([module]).restore()
    assert list(reader) == ['second']


def test_the_rows_of_a_big_table_are_not_walked():
    module = nn.Identity()
    module.rows = [[[0] * 100] * 100 for _ in range(100)]
    module.long = [[0] for _ in range(1000)]
    state = ModuleState([module])
    assert len(list(state.containers())) < 200
    module.long.append([1])
    state.restore()
    assert len(module.long) == 1000


def test_a_lazy_layer_gets_its_class_back():
    layer = nn.LazyLinear(2)
    state = ModuleState([layer])
    layer(torch.ones(1, 3))
    state.restore()
    assert type(layer) is nn.LazyLinear
