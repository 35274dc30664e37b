import re

import pytest
import torch

pytest.importorskip('pytorch_lightning')

import retiarii_py.nn as nn
from retiarii_py import RetiariiExperiment, SpaceError, strategy
from retiarii_py.evaluator import Classification
from retiarii_py.oneshot import Supernet, memory
from retiarii_py.oneshot.policies.differentiable import Darts
from retiarii_py.oneshot.policies.limits import PathWithinLimits
from retiarii_py.store.store import Store
from retiarii_py.units import parse_bytes
from tests.oneshot.spaces import loaders, space_of


def blocks():
    """The heavy candidate has another place in each choice, and is the only one that can learn."""

    def block(place):
        candidates = [nn.Identity(), nn.Tanh()]
        candidates.insert(place, nn.Sequential(nn.Linear(4, 2048), nn.ReLU(), nn.Linear(2048, 4)))
        return nn.LayerChoice(candidates, label=f'op{place}')

    return nn.Sequential(*map(block, range(3)), nn.Linear(4, 3))


def experiment_of(method='DARTS', batch_size=1024, **data):
    evaluator = Classification(max_epochs=1, max_steps=2, **{**loaders((4,), 1024, batch_size), **data})
    return RetiariiExperiment(space_of(blocks), evaluator, strategy=getattr(strategy, method)(seed=0))


def supernet_cost(experiment):
    with Store(experiment.directory) as store:
        return store.attachment('oneshot')['supernet']


def test_a_supernet_that_the_gpu_cannot_hold_is_refused_with_a_batch_size_that_works(make_config, monkeypatch):
    monkeypatch.setattr(memory, 'free_memory', lambda device: parse_bytes('50MiB'))
    with pytest.raises(torch.OutOfMemoryError, match='training batch size of 1024.*would fit.*Proxyless') as error:
        experiment_of().run(make_config())
    fitting = int(re.search(r'A batch size of (\d+) would fit', str(error.value))[1])
    experiment_of(batch_size=fitting).run(make_config())
    with pytest.raises(torch.OutOfMemoryError):
        experiment_of(batch_size=fitting + 1).run(make_config())
    with pytest.raises(torch.OutOfMemoryError, match='validation batch size of 1024'):
        experiment_of(batch_size=8, val_dataloaders=loaders((4,), 1024, 1024)['val_dataloaders']).run(make_config())


def test_a_sampling_method_is_profiled_on_its_heaviest_path(make_config):
    experiment = experiment_of('ENAS')
    experiment.run(make_config())
    module, profiler = experiment.evaluator.profile_target(experiment.space.build({'op0': 0, 'op1': 1, 'op2': 2}))
    assert supernet_cost(experiment)['peak_allocated'] == pytest.approx(profiler(module).peak_allocated, rel=0.01)


def test_every_weight_counts_with_its_optimizer_state_though_a_path_uses_few(make_config):
    space = space_of(lambda: nn.LayerChoice([nn.Linear(4, 2**16) for _ in range(4)]))
    experiment = RetiariiExperiment(space, Classification(max_steps=1, **loaders((4,), 2)), strategy=strategy.ENAS())
    experiment.run(make_config())
    space = space_of(lambda: nn.Linear(4, 2**16))
    module, profiler = experiment.evaluator.profile_target(space)
    idle = 3 * 3 * 4 * 5 * 2**16  # three more layers, each with two moments
    assert supernet_cost(experiment)['peak_allocated'] == pytest.approx(profiler(module).peak_allocated + idle, rel=0.1)


@pytest.mark.parametrize('method', ['DARTS', 'RandomOneShot'])
def test_the_export_respects_the_memory_limit(make_config, capfd, monkeypatch, method):
    heavy = {'op0': [0.8, 0.1, 0.1], 'op1': [0.1, 0.8, 0.1], 'op2': [0.1, 0.1, 0.8]}
    monkeypatch.setattr(Darts, 'probabilities', lambda self: heavy)
    experiment = experiment_of(method)
    experiment.run(make_config(memory_limit='45MiB'))
    assert re.search(r'does not fit the memory limit of 45.* A batch size of \d+ would fit', capfd.readouterr().err)
    for sample in experiment.export_top_models(5):
        module, profiler = experiment.evaluator.profile_target(experiment.space.build(sample))
        assert profiler(module).fits('45MiB')


def test_a_limit_that_no_candidate_meets_is_refused_before_training(make_config):
    experiment = experiment_of()
    with pytest.raises(SpaceError, match='No candidate is within the limits.*No batch size would fit'):
        experiment.run(make_config(memory_limit='1KiB'))
    assert experiment.evaluator.trainer.global_step == 0


def test_a_limit_that_few_candidates_meet_keeps_the_surest_choices():
    space = space_of(lambda: nn.Sequential(*(nn.LayerChoice([nn.ReLU(), nn.Tanh()], label=f'{i}') for i in range(30))))
    policy = Darts(Supernet(space)._mixer, None)
    for label, alpha in policy.alphas.items():
        alpha.data[1] = 1 + int(label) / 10
    path = PathWithinLimits(policy, lambda path: max(0, sum(path.values()) - 3)).likeliest()
    assert {label for label, index in path.items() if index} == {'27', '28', '29'}
