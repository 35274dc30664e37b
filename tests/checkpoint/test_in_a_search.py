import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, fixed_arch, model_wrapper, strategy
from retiarii_py.checkpoint import Plan
from retiarii_py.profiler import MemoryProfiler, profile

BATCH = torch.empty(1 << 16, 4, device='meta')


@model_wrapper
class Space(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 32)
        self.body = nn.Repeat(
            lambda index: nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh()),
            nn.ValueChoice([1, 10], label='depth'),
        )
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


def deep_peak():
    with fixed_arch({'depth': 10}):
        return profile(Space(), BATCH).peak_allocated


def search(evaluator, config):
    experiment = RetiariiExperiment(Space(), evaluator, strategy=strategy.GridSearch())
    experiment.run(config)
    return sorted(RetiariiExperiment.load(experiment.directory).trials, key=lambda trial: trial.sample['depth'])


@pytest.fixture
def run(make_config):
    def peak_of_what_is_trained(model_cls):
        model = model_cls()
        model(torch.randn(8, 4)).sum().backward()
        return profile(model, BATCH).peak_allocated

    def run(platform='inline', **fields):
        config = make_config(platform, profiler=MemoryProfiler(BATCH), **fields)
        return search(FunctionalEvaluator(peak_of_what_is_trained), config)

    return run


def test_a_worker_trains_an_over_limit_candidate_with_its_plan(run):
    limit = int(deep_peak() * 0.8)
    shallow, deep = run('local', memory_limit=limit, over_memory='checkpoint')
    plan = Plan.from_json(deep.details['checkpoint_plan'])

    assert shallow.status == deep.status == 'succeeded' and 'checkpoint_plan' not in shallow.details
    assert deep.metric == deep.cost.peak_allocated == plan.peak_allocated <= limit
    assert 0 < plan.extra_flops < 0.3


@pytest.mark.parametrize(
    ('share', 'fields', 'reason'),
    [
        (0.8, {}, 'over the memory limit'),
        (0.8, {'over_memory': 'checkpoint', 'max_recomputation': 0.01}, 'max_recomputation'),
        (0.2, {'over_memory': 'checkpoint'}, 'at best'),
    ],
)
def test_rejections_say_why(run, share, fields, reason):
    _, deep = run(memory_limit=int(deep_peak() * share), **fields)

    assert deep.status == 'rejected' and reason in deep.error


@pytest.mark.parametrize('own_step', [False, True])
def test_lightning(make_config, own_step):
    lightning = pytest.importorskip('retiarii_py.evaluator.lightning')
    counts = []

    class Counting(lightning.ClassificationModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    def count(module, args, output):
        if type(module) is torch.nn.Linear and type(output) is torch.Tensor and not output.is_meta:
            counts.append(torch._C._current_graph_task_id() >= 0)

    data = TensorDataset(torch.randn(BATCH.shape), torch.randint(2, BATCH.shape[:1]))
    loaders = {
        'train_dataloaders': DataLoader([data[:]], batch_size=None),
        'val_dataloaders': DataLoader([data[:8]], batch_size=None),
    }
    module = Counting() if own_step else lightning.ClassificationModule()
    evaluator = lightning.Lightning(module, lightning.Trainer(max_epochs=1), **loaders)
    limit = int(deep_peak() * 0.8)
    with torch.nn.modules.module.register_module_forward_hook(count):
        _, deep = search(evaluator, make_config(memory_limit=limit, over_memory='checkpoint'))

    assert deep.status == 'succeeded' and deep.cost.peak_allocated <= limit
    assert any(counts), 'no layer ran again during backward'


def test_the_step_time_of_a_planned_candidate_has_its_recomputation(run):
    with fixed_arch({'depth': 10}):
        unplanned = profile(Space(), BATCH).step_time
    fields = {'memory_limit': int(deep_peak() * 0.8), 'over_memory': 'checkpoint'}
    _, planned = run(**fields)
    assert planned.cost.step_time > 1.01 * unplanned
    _, refused = run(**fields, limits={'step_time': 1.01 * unplanned})
    assert refused.status == 'rejected'
