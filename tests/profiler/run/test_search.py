"""`RunProfiler` in a search, and the command line."""

import json
import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    resumable,
    save_weights,
    strategy,
)
from retiarii_py.cli import main
from retiarii_py.profiler import RunProfiler
from tests.report.runs import picture_of

MiB = 1 << 20


@model_wrapper
class Deep(nn.Sequential):
    def __init__(self):
        width = nn.ValueChoice([8, 64], label='width')
        blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(12)]
        super().__init__(nn.Linear(4, width), *blocks, nn.Linear(width, 2))


def train(model_cls, rows, validation_rows):
    """Trains for real on a few rows only, to be quick."""
    if not current_trial().profiling:
        rows = validation_rows = 4
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    model = model_cls().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in resumable(range(2), model, optimizer):
        model.train()
        for (x,) in DataLoader(TensorDataset(torch.zeros(4, rows, 4)), batch_size=None):
            optimizer.zero_grad()
            model(x.to(device)).sum().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = model(torch.zeros(validation_rows, 4, device=device)).mean()
        report_intermediate_result(score)
        save_weights(model)
    return 0.5


def evaluate_on_held_out_data():
    return 0.5


def train_and_test(model_cls):
    train(model_cls, 8, 8)
    return evaluate_on_held_out_data()


def search(config, rows=8, validation_rows=8):
    evaluator = FunctionalEvaluator(train, rows=rows, validation_rows=validation_rows)
    experiment = RetiariiExperiment(Deep(), evaluator, strategy=strategy.GridSearch())
    experiment.run(config)
    return experiment, {trial.sample['width']: trial for trial in experiment.trials}


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_a_candidate_whose_validation_is_too_large_is_rejected(make_config, platform):
    config = make_config(platform, profiler=RunProfiler('T4'), memory_limit='100MiB')
    _, trials = search(config, validation_rows=200_000)
    assert (trials[8].status, trials[64].status) == ('succeeded', 'rejected')
    assert trials[64].cost.peak_allocated > 2 * 200_000 * 64 * 4
    assert trials[8].cost.params == 40 + 12 * 72 + 18
    assert trials[8].cost.flops == 2 * 8 * (32 + 12 * 64 + 16)
    assert len(trials[8].intermediate_metrics) == 2


def test_what_the_figures_leave_out_is_said_once(make_config, capsys):
    config = make_config('inline', profiler=RunProfiler('T4'), memory_limit='100MiB', log_level='warning')
    RetiariiExperiment(Deep(), FunctionalEvaluator(train_and_test), strategy=strategy.GridSearch()).run(config)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith('The predicted cost is approximate') and 'evaluate_on_held_out_data()' in line


def test_a_plan_makes_the_whole_run_fit_and_the_picture_shows_it(make_config):
    config = make_config(profiler=RunProfiler(), memory_limit='300MiB', over_memory='checkpoint')
    experiment, trials = search(config, rows=65536)
    plan = trials[64].details['checkpoint_plan']
    assert trials[64].status == 'succeeded'
    assert trials[64].cost.peak_reserved <= 300 * MiB < plan['unplanned_peak_reserved']
    picture = picture_of(experiment, trials[64])
    assert picture.problem is None and picture.nodes
    assert picture.timeline['peak']['allocated'] == trials[64].cost.peak_allocated
    assert [part for part, _ in picture.timeline['phases']][-1] == 'training'


@model_wrapper
def deep_function():
    return torch.nn.Sequential(*Deep())


def test_a_space_that_is_a_function_gets_a_plan(make_config):
    evaluator = FunctionalEvaluator(train, rows=65536, validation_rows=8)
    experiment = RetiariiExperiment(deep_function(), evaluator, strategy=strategy.GridSearch())
    experiment.run(make_config(profiler=RunProfiler(), memory_limit='300MiB', over_memory='checkpoint'))
    [wide] = [trial for trial in experiment.trials if 'checkpoint_plan' in trial.details]
    assert wide.status == 'succeeded' and wide.cost.peak_reserved <= 300 * MiB


def test_no_plan_helps_validation(make_config):
    config = make_config(profiler=RunProfiler(), memory_limit='100MiB', over_memory='checkpoint')
    _, trials = search(config, validation_rows=200_000)
    assert trials[64].status == 'rejected' and 'at best' in trials[64].error


def test_a_limit_without_a_profiler_suggests_this_one(make_config):
    with pytest.raises(ValueError, match=r'RunProfiler\(\)'):
        search(make_config(memory_limit='1GiB'))


SCRIPT = """
import argparse, torch
from settings_of_script import DEVICE
parser = argparse.ArgumentParser()
parser.add_argument('--limit', type=int, required=True)
model = torch.nn.Linear(1000, parser.parse_args().limit).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10**8):
    model(torch.randn(8, 1000).to(DEVICE)).sum().backward()
    optimizer.step()
torch.save(model, __file__ + '.pt')
"""


def test_the_command_follows_a_script_with_its_own_arguments(scripts, capsys):
    scripts.write('import torch\nDEVICE = "cuda" if torch.cuda.is_available() else "cpu"', 'settings_of_script.py')
    script = scripts.write(SCRIPT)
    assert main(['profile', '--json', '--limit', '1GiB', str(script), '--limit', '50']) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures['params'], figures['fits'], figures['peak_part']) == (50_050, True, 'training')
    assert not list(script.parent.glob('*.pt')) and 'settings_of_script' not in sys.modules
    assert main(['profile', str(script)]) != 0
    assert 'required: --limit' in capsys.readouterr().err


TORCHRUN_SCRIPT = """
import os, torch
from torch.distributed import init_process_group
init_process_group('nccl')
rank = int(os.environ['LOCAL_RANK'])
torch.cuda.set_device(rank)
assert torch.distributed.get_world_size() == torch.cuda.device_count() == 8
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 50).to(rank), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10**8):
    model(torch.randn(8, 1000)).sum().backward()
    optimizer.step()
"""


def test_the_command_follows_the_first_rank_of_a_script_for_torchrun(scripts, capsys):
    assert main(['profile', '--json', '--ranks', '8', str(scripts.write(TORCHRUN_SCRIPT))]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures['params'] == 50_050 and 'one of 8 ranks' in figures['notes'][0]
    assert 'WORLD_SIZE' not in os.environ
