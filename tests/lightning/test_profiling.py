import pytest
import torch

pytest.importorskip('pytorch_lightning')

import pytorch_lightning
import torchmetrics

from retiarii_py import RetiariiExperiment, report_final_result, strategy
from retiarii_py.evaluator import Classification, Lightning, LightningModule, Trainer
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import RunProfiler, on_meta, profile
from retiarii_py.space import ValueChoice
from retiarii_py.store.store import Store
from tests.lightning.parts import Net, loaders, module_of

Own = module_of(LightningModule)


def wide():
    with on_meta():
        return SearchSpace(Net()).build({'width': 512})


def predicted(evaluator):
    module, profiler = evaluator.profile_target(wide())
    return profiler(module)


def by_hand(rows, **keywords):
    def loss(output):
        return torch.nn.functional.cross_entropy(output, torch.zeros(rows, dtype=torch.long).to('meta'))

    return profile(wide(), torch.empty(rows, 4), loss=loss, **keywords)


@pytest.mark.parametrize(
    ('arguments', 'keywords'),
    [
        ({}, {}),
        ({'precision': 'bf16-mixed'}, {'precision': 'bf16'}),
        ({'precision': 16}, {'precision': 'fp16'}),
        ({'optimizer': torch.optim.SGD}, {'optimizer': lambda parameters: torch.optim.SGD(parameters, 0.1)}),
    ],
)
def test_the_step_is_the_one_written_by_hand(arguments, keywords):
    found, expected = predicted(Classification(**arguments, **loaders())), by_hand(32, **keywords)
    assert (found.peak_allocated, found.flops) == (expected.peak_allocated, expected.flops)


def test_a_searched_batch_size_is_scored_at_its_own_size():
    space = SearchSpace(Net(), Classification(**loaders(batch_size=ValueChoice([8, 2048], label='batch'), rows=2048)))
    for rows in (8, 2048):
        assert predicted(space.evaluator_for({'batch': rows})).peak_allocated == by_hand(rows).peak_allocated


def test_a_loss_with_class_weights():
    evaluator = Classification(torch.nn.CrossEntropyLoss(torch.ones(3)), **loaders())
    assert predicted(evaluator).peak_allocated == pytest.approx(by_hand(32).peak_allocated, abs=1024)


class WithMetric(Own):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy('multiclass', num_classes=3)

    def training_step(self, batch, batch_idx):
        output = self.model(batch[0].to(self.device))
        self.log('train_acc', self.accuracy(output, batch[1]))
        return torch.nn.functional.cross_entropy(output, batch[1])


class Manual(Own):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)['loss'])
        self.optimizers().step()


class NeedsItsHooks(Own):
    def setup(self, stage):
        if stage == 'fit':
            self.steps = self.trainer.estimated_stepping_batches

    def on_train_start(self):
        self.scale = torch.ones((), device=self.device)

    def training_step(self, batch, batch_idx):
        assert self.steps > self.global_step and self.trainer.training
        self.log('rate', 10 * self.trainer.optimizers[0].param_groups[0]['lr'])
        self.log('next', 10 * self.lr_schedulers().get_last_lr()[0])
        return super().training_step(batch, batch_idx)['loss'] * self.scale


class ManualWithHooks(NeedsItsHooks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.log('own', 10 * self.optimizers().param_groups[0]['lr'])
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()


class WithSchedulerSettings(Own):
    def configure_optimizers(self):
        optimizers, [scheduler] = super().configure_optimizers()
        return optimizers, [{'scheduler': scheduler, 'interval': 'step'}]


@pytest.mark.parametrize('module', [Own, WithMetric, Manual, NeedsItsHooks, ManualWithHooks, WithSchedulerSettings])
def test_a_users_module_is_profiled_through_its_own_step(module):
    evaluator = Lightning(module(), Trainer(max_epochs=2), **loaders(batch_size=96))
    found, expected = predicted(evaluator), by_hand(96)
    assert (found.params, found.flops) == (expected.params, expected.flops)
    assert found.peak_allocated == pytest.approx(expected.peak_allocated, rel=0.01)
    assert not hasattr(evaluator.module, 'model')


def test_profiling_draws_no_random_number():
    evaluator, model = Classification(**loaders()), wide()
    state = torch.get_rng_state()
    evaluator.profile_target(model)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize('module', [NeedsItsHooks, ManualWithHooks])
def test_a_supernet_is_profiled_with_what_the_hooks_have_set_up(module, make_config):
    evaluator = Lightning(module(), Trainer(max_epochs=1), **loaders(batch_size=96))
    experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.RandomOneShot(seed=0, optimize_mode='maximize'))
    experiment.run(make_config(memory_limit='1GiB'))
    with Store(experiment.directory) as store:
        cost = store.attachment('oneshot')['supernet']
    assert cost['flops'] == by_hand(96).flops
    assert {trial.status for trial in experiment.trials} == {'succeeded'}


def test_the_step_of_a_space_that_is_a_lightning_module_under_a_plain_trainer(tmp_path):
    model = NeedsItsHooks()
    model.model = wide()
    trainer = pytorch_lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, precision='bf16-true')
    module, profiler = Lightning(None, trainer, **loaders(batch_size=96)).profile_target(model)
    assert profiler(module).breakdown['weights'] < 0.7 * by_hand(96).breakdown['weights']
    assert not list(tmp_path.iterdir()) and not trainer.optimizers


def test_a_module_that_reports_a_dict_itself_is_followed_to_its_end(make_config):
    class Reporting(Own):
        def validation_step(self, batch, batch_idx):
            self.model(batch[0])

        def on_fit_end(self):
            report_final_result({'recall': 0.5})

    evaluator = Lightning(Reporting(), Trainer(max_epochs=1, limit_train_batches=1), **loaders())
    experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.GridSearch(objectives={'recall': 'maximize'}))
    experiment.run(make_config(max_trial_number=1, profiler=RunProfiler(gpu='T4')))
    (trial,) = experiment.trials
    assert trial.metric == 0.5 and trial.cost is not None
