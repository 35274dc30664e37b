"""A Lightning trial that is paused after every epoch ends as one that ran through."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset

from retiarii_py import RetiariiExperiment, current_trial, model_wrapper, strategy
from retiarii_py.evaluator import DataLoader, Lightning, LightningModule, Trainer
from retiarii_py.evaluator.reporting import RunningTrial, TrialPruned, running
from retiarii_py.mutators import SearchSpace
from tests.experiment.parts import Sized
from tests.experiment.test_pausing import TakesTurns, epochs_run, results


class Module(LightningModule):
    def training_step(self, batch, index):
        return torch.nn.functional.dropout(self.model(batch[0]), 0.3).square().mean()

    def validation_step(self, batch, index):
        self.log('val_loss', self.model(batch[0]).square().mean() + self.global_step % 8)

    def on_train_epoch_end(self):
        with (current_trial().directory / 'epochs').open('a') as file:
            file.write(str(self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {'optimizer': optimizer, 'lr_scheduler': {'scheduler': plateau, 'monitor': 'val_loss'}}


@pytest.mark.parametrize('patience', [None, 2])
def test_paused_trials_end_like_those_that_ran_through(make_config, patience):
    data = TensorDataset(torch.randn(12, 2))
    experiments = []
    for searcher in (strategy.GridSearch, TakesTurns):
        callbacks = [pl.callbacks.EarlyStopping('val_loss', patience=patience)] if patience else []
        trainer = Trainer(max_epochs=6, callbacks=callbacks, logger=False)
        evaluator = Lightning(Module(), trainer, DataLoader(data, 4, shuffle=True), DataLoader(data, 6))
        experiments.append(RetiariiExperiment(Sized([1, 2]), evaluator, strategy=searcher(optimize_mode='minimize')))
        experiments[-1].run(make_config(seed=0))
    straight, paused = experiments
    assert [trial.status for trial in paused.trials] == ['succeeded'] * 2
    assert results(paused) == results(straight) and epochs_run(paused) == epochs_run(straight)


@model_wrapper
def pretrained(file):
    backbone = torch.nn.Linear(2, 20_000)
    backbone.load_state_dict(torch.load(file))
    return torch.nn.Sequential(torch.nn.Linear(2, 2), backbone)


class Thawing(Module):
    """The backbone changes only after the best epoch, which is the second."""

    def on_after_backward(self):
        if self.current_epoch < 3:
            self.model[1].zero_grad()

    def validation_step(self, batch, index):
        self.log('val_loss', abs(self.current_epoch - 1.0))


def test_a_pause_leaves_out_what_is_pretrained(tmp_path):
    torch.save(torch.nn.Linear(2, 20_000).state_dict(), tmp_path / 'backbone.pt')
    space = SearchSpace(pretrained(tmp_path / 'backbone.pt'))
    data = DataLoader(TensorDataset(torch.randn(4, 2)), 4)

    def attempt(folder, stop_after=None):
        curve = []
        folder.mkdir(exist_ok=True)
        trial = RunningTrial(1, {}, folder, 0, 'run', lambda value: curve.append(value) or len(curve) == stop_after)
        trainer = Trainer(max_epochs=5, callbacks=[pl.callbacks.EarlyStopping('val_loss', patience=9)], logger=False)
        torch.manual_seed(0)
        with running(trial):
            Lightning(Thawing(), trainer, data, data).evaluate(lambda: space.build({}))
        return torch.load(folder / 'weights.pt')

    sizes = []
    for stop_after in 3, 4:
        with pytest.raises(TrialPruned):
            attempt(tmp_path / 'paused', stop_after)
        [state] = (tmp_path / 'paused' / 'resumable').iterdir()
        sizes.append(state.stat().st_size)
    assert sizes[0] < (tmp_path / 'backbone.pt').stat().st_size / 4 < sizes[1]
    torch.testing.assert_close(attempt(tmp_path / 'paused'), attempt(tmp_path / 'through'), rtol=0, atol=0)
