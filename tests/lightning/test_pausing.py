"""A Lightning trial that is paused after every epoch ends as one that ran through."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset

from retiarii_py import RetiariiExperiment, current_trial, strategy
from retiarii_py.evaluator import DataLoader, Lightning, LightningModule, Trainer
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
