"""NNI 3's spaces and evaluators in our experiment."""

# ruff: noqa: E402

import json

import pytest
import torch

nni = pytest.importorskip('nni')

from nni.mutable import ExpressionConstraint
from nni.nas import evaluator as nni_evaluator
from nni.nas.hub import pytorch as hub
from nni.nas.nn.pytorch import InputChoice, LayerChoice, ModelSpace, MutableLinear, Repeat
from nni.nas.space import model_context

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, model_wrapper, strategy
from retiarii_py.compat.nni3 import PeakMemoryProfiler
from retiarii_py.profiler import MemoryProfiler, profile


class Nested(ModelSpace):
    def __init__(self, outputs=2):
        super().__init__()
        width = nni.choice('width', [4, 8])
        wide = torch.nn.Sequential(MutableLinear(4, width), MutableLinear(width, 4))
        self.first = LayerChoice({'wide': wide, 'skip': torch.nn.Identity()}, label='first')
        self.rest = Repeat(lambda i: LayerChoice([torch.nn.ReLU(), torch.nn.Tanh()], label=f'op{i}'), (0, 1), label='n')
        self.pick = InputChoice(2, label='pick')
        self.head = torch.nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.pick([x, self.rest(self.first(x))]))


def count_parameters(model_cls):
    nni.report_final_result(sum(each.numel() for each in model_cls().parameters()))


def test_grid_tries_each_network_once_and_exports_for_nni(make_config):
    exp = RetiariiExperiment(Nested(3), FunctionalEvaluator(count_parameters), strategy=strategy.GridSearch())
    exp.run(make_config())
    assert len(exp.trials) == 3 * 3 * 2
    assert exp.trials[-1].sample == {'first': 'skip', 'n': 1, 'op0': 1, 'pick': [1]}
    assert {trial.metric for trial in exp.trials} == {15, 15 + 40, 15 + 76}
    with model_context(json.loads(json.dumps(exp.export_top_models(optimize_mode='minimize')[0]))):
        assert isinstance(Nested().first, torch.nn.Identity)


def test_a_broken_constraint_rejects_the_candidate(make_config):
    class Bounded(ModelSpace):
        def __init__(self):
            super().__init__()
            a, b = nni.choice('a', [1, 2]), nni.choice('b', [1, 2])
            self.layer = MutableLinear(a, b)
            self.add_mutable(ExpressionConstraint(a + b < 4, label='small'))

    exp = RetiariiExperiment(Bounded(), FunctionalEvaluator(count_parameters), strategy=strategy.GridSearch())
    exp.run(make_config())
    assert [trial.status for trial in exp.trials] == ['succeeded'] * 3 + ['rejected']


def test_an_nni_evaluator_with_its_own_mutables_trains_our_space(make_config):
    @model_wrapper
    class Ours(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, nn.ValueChoice([2, 3], label='size'))

    def evaluate(model, rate, times):
        assert nni.get_current_parameter().sample['size'] == model.layer.out_features
        nni.report_intermediate_result(nni.get_sequence_id())
        nni.report_final_result(rate * times)

    mutables = {'rate': nni.loguniform('rate', 1e-4, 1), 'times': nni.choice('times', [1, 10])}
    exp = RetiariiExperiment(
        Ours(), nni_evaluator.FunctionalEvaluator(evaluate, **mutables), strategy=strategy.Random()
    )
    exp.enqueue({'size': 2, 'rate': 0.123, 'times': 10})
    exp.run(make_config(max_trial_number=5))
    assert exp.trials[0].metric == 0.123 * 10
    for trial in exp.trials:
        assert trial.metric == trial.sample['rate'] * trial.sample['times']
        assert trial.intermediate_metrics == [trial.id - 1]
    assert nni.get_current_parameter() is None


def test_nnis_classification_runs_in_a_worker(make_config, tmp_path):
    from nni.nas.evaluator.pytorch import Classification, DataLoader

    data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.arange(8) % 2)
    evaluator = Classification(
        learning_rate=nni.choice('lr', [0.1, 0.01]),
        train_dataloaders=DataLoader(data, batch_size=4),
        val_dataloaders=DataLoader(data, batch_size=4),
        num_classes=2,
        max_epochs=2,
        export_onnx=False,
        default_root_dir=str(tmp_path),
    )
    exp = RetiariiExperiment(Nested(), evaluator, strategy=strategy.Random(seed=0))
    exp.run(make_config('local', max_trial_number=2))
    assert [(trial.error, len(trial.intermediate_metrics)) for trial in exp.trials] == [(None, 2)] * 2


def test_the_profiler_gives_the_figure_of_the_frozen_model_and_filters():
    from nni.nas.oneshot.pytorch.profiler import RangeProfilerFilter

    inputs = torch.empty(4096, 4)
    profiler = PeakMemoryProfiler(Nested(), inputs, cost='peak_allocated', optimizer='sgd')
    small, large = ({'first': 'wide', 'width': width, 'n': 0, 'pick': [1], 'lr': 1} for width in (4, 8))
    expected = profile(Nested().freeze(small), inputs, optimizer='sgd').peak_allocated
    assert profiler.profile(small) == expected
    fits = RangeProfilerFilter(profiler, max=expected)
    assert fits(small) and not fits(large)


NASNET = {'width': (8, 16), 'num_cells': 3, 'dataset': 'cifar'}
HUB = {
    'NasBench101': {'stem_out_channels': 16, 'num_modules_per_stack': 1},
    'NasBench201': {'stem_out_channels': 8, 'num_modules_per_stack': 1},
    **dict.fromkeys(('NASNet', 'ENAS', 'AmoebaNet', 'PNAS', 'DARTS'), NASNET),
    'MobileNetV3Space': {'num_labels': 10, 'depth_range': (1, 2)},
    'ProxylessNAS': {'num_labels': 10, 'width_mult': 0.25},
    'ShuffleNetSpace': {'num_labels': 10, 'channel_search': True},
    'AutoFormer': {'search_depth': (1, 2), 'img_size': 32, 'num_labels': 10},
}


@pytest.mark.parametrize('name', HUB)
def test_every_hub_space_is_sampled_scored_and_trained(name, make_config):
    images = torch.randn(2, 3, *[224 if name == 'ShuffleNetSpace' else 32] * 2)

    def train(model_cls):
        model = model_cls()
        torch.nn.functional.cross_entropy(model(images), torch.arange(2)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return sum(each.numel() for each in model.parameters())

    exp = RetiariiExperiment(
        getattr(hub, name)(**HUB[name]), FunctionalEvaluator(train), strategy=strategy.Random(seed=0)
    )
    exp.run(make_config(max_trial_number=1, profiler=MemoryProfiler(images)))
    trial = exp.trials[-1]
    assert trial.status == 'succeeded', trial.error
    assert trial.cost.params == trial.metric and trial.cost.peak_reserved > 0


def test_a_one_shot_strategy_says_what_can_search_a_model_space():
    with pytest.raises(TypeError, match='For an NNI 3 ModelSpace, use a multi-trial'):
        RetiariiExperiment(Nested(), FunctionalEvaluator(count_parameters), strategy=strategy.DARTS())
