import pytest
import torch
from torch import nn

from retiarii_py import (
    FunctionalEvaluator,
    ModuleMutator,
    Mutator,
    RetiariiExperiment,
    SampleError,
    SpaceError,
    fixed_arch,
    strategy,
)
from retiarii_py.mutators import SearchSpace, replay
from retiarii_py.nn import LayerChoice
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.strategy.base import grid
from tests.space.spaces import Net


class Activations(ModuleMutator):
    def __init__(self, pattern='*'):
        super().__init__(pattern, nn.ReLU, label='act')

    def mutate_module(self, name, module):
        return self.choice({'keep': module, 'gelu': nn.GELU(), 'remove': nn.Identity()})


class AddDropout(ModuleMutator):
    def mutate_module(self, name, module):
        if self.choice([False, True]):
            return nn.Sequential(module, nn.Dropout(self.choice([0.1, 0.5])))
        return None


def mlp():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())


def test_later_choices_exist_only_when_they_are_reached():
    space = SearchSpace(mlp(), applied_mutators=[AddDropout('0', label='drop')])
    samples = list(grid(space))
    assert samples == [{'drop/0': False}, {'drop/0': True, 'drop/0/2': 0.1}, {'drop/0': True, 'drop/0/2': 0.5}]
    assert space.build(samples[2])[0][1].p == 0.5


def test_the_base_model_is_left_alone_and_its_weights_are_inherited():
    base = mlp()
    built = SearchSpace(base, applied_mutators=[Activations()]).build({'act/1': 'gelu', 'act/3': 'remove'})
    assert [type(module) for module in (*built[1::2], *base[1::2])] == [nn.GELU, nn.Identity, nn.ReLU, nn.ReLU]
    assert torch.equal(built[0].weight, base[0].weight) and built[0].weight is not base[0].weight


def test_a_mutator_sees_the_modules_that_inline_choices_gave():
    space = SearchSpace(Net(), applied_mutators=[AddDropout('body.*', nn.Conv2d, label='drop')])
    assert all(('drop/body.0' in sample) == (sample['op0'] == 'conv') for sample in grid(space))


@pytest.mark.parametrize('name', ['Random', 'GridSearch', 'RegularizedEvolution', 'Bayesian', 'TPE'])
def test_they_are_searched_scored_replayed_and_exported(make_config, name):
    def gelus(model):
        return sum(isinstance(module, nn.GELU) for module in model.modules())

    evaluator = FunctionalEvaluator(lambda model_cls: gelus(model_cls()))
    experiment = RetiariiExperiment(mlp(), evaluator, [Activations()], getattr(strategy, name)(seed=0))
    experiment.run(make_config(profiler=MemoryProfiler(torch.empty(3, 2))))
    assert [trial.cost.params for trial in experiment.trials] == [32] * 9
    for trial in experiment.trials:
        *_, last = replay(experiment.space, trial.history)
        assert gelus(last.build()) == trial.metric
    with fixed_arch(experiment.export_top_models()[0]):
        assert gelus(Activations().rewrite(mlp())) == 2
    with pytest.raises(SampleError, match='pass applied_mutators'):
        list(replay(mlp(), experiment.trials[0].history))


def test_a_stock_resnet_in_a_worker(make_config):
    torchvision = pytest.importorskip('torchvision')

    def count(model_cls):
        model = model_cls().eval()
        assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 1000)
        return sum(isinstance(module, nn.GELU) for module in model.modules())

    mutators = [Activations('layer4.*')]
    experiment = RetiariiExperiment(
        torchvision.models.resnet18(), FunctionalEvaluator(count), mutators, strategy.Random()
    )
    experiment.run(make_config('local', max_trial_number=3))
    assert [trial.metric for trial in experiment.trials] == [
        list(trial.sample.values()).count('gelu') for trial in experiment.trials
    ]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(SpaceError, match=r"'act' matches no module of Sequential.*'layer1\.\*'"):
        SearchSpace(mlp(), applied_mutators=[Activations('layer1.*')])


def test_a_graph_mutator_is_pointed_to_its_replacement():
    with pytest.raises(SpaceError, match='ModuleMutator'):
        SearchSpace(Net(), applied_mutators=[Mutator()])


def test_an_edit_that_raises_costs_only_its_candidate(make_config):
    class Groups(ModuleMutator):
        def mutate_module(self, name, module):
            return nn.Conv1d(4, 4, 1, groups=self.choice([1, 3, 2]))

    evaluator = FunctionalEvaluator(lambda model_cls: model_cls()[0].groups)
    mutator = Groups(types=[nn.Conv1d])
    experiment = RetiariiExperiment(nn.Sequential(nn.Conv1d(4, 4, 1)), evaluator, [mutator], strategy.GridSearch())
    experiment.run(make_config())
    assert [trial.metric for trial in experiment.trials] == [1, None, 2]
    assert 'divisible by groups' in experiment.trials[1].error
    with pytest.raises(SampleError, match='not a candidate'):
        experiment.enqueue({'Groups/0': 5})


def test_an_inline_choice_in_an_edit_is_refused():
    class Inline(ModuleMutator):
        def mutate_module(self, name, module):
            return LayerChoice([module, nn.Tanh()], label='act')

    with pytest.raises(SpaceError, match=r"'act'.*self\.choice"):
        SearchSpace(mlp(), applied_mutators=[Inline('1')])


def test_a_class_is_no_pattern():
    with pytest.raises(TypeError, match='types='):
        AddDropout(nn.ReLU)


def test_an_edit_may_read_the_weights():
    class Rescale(ModuleMutator):
        def mutate_module(self, name, module):
            nn.init.constant_(module.bias, module.weight.std().item() * self.choice([1, 2]))

    assert list(grid(SearchSpace(mlp(), applied_mutators=[Rescale('0')]))) == [{'Rescale/0': 1}, {'Rescale/0': 2}]
