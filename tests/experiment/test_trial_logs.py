"""The logs that a function writes say which trial they are of."""

import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, current_trial, nn, strategy
from tests.experiment.parts import Sized


def log_a_loss(model_cls, lr):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(current_trial().directory / 'log')) as writer:
        writer.add_scalar('loss', 0.5)
    return {'default': 1, 'tags': current_trial().tags}


def logged_in(folder):
    return b''.join(file.read_bytes() for file in folder.iterdir())


def test_a_writer_gets_the_tags_of_its_trial(make_config, tmp_path):
    writers = pytest.importorskip('tensorboardX')
    evaluator = FunctionalEvaluator(log_a_loss, lr=nn.ValueChoice([0.1, 0.2], label='lr'))
    exp = RetiariiExperiment(Sized([1]), evaluator, strategy=strategy.GridSearch())
    exp.run(make_config())
    assert len(exp.trials) == 2
    for trial in exp.trials:
        tags = trial.metrics['tags']
        assert (tags['trial_id'], tags['sample.lr']) == (trial.id, trial.sample['lr'])
        log = logged_in(trial.directory / 'log')
        assert log.count(b'trial_id') == 1 and f'"trial_id": {trial.id}'.encode() in log
        assert f'"sample.lr": {trial.sample["lr"]}'.encode() in log

    writers.SummaryWriter(str(tmp_path / 'after')).close()
    assert b'trial_id' not in logged_in(tmp_path / 'after')
