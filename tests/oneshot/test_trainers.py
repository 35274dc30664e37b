import io
import json
import logging

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import ConcatDataset, TensorDataset

import retiarii_py.nn as nn
from retiarii_py import SpaceError, fixed_arch
from retiarii_py.compat.oneshot import DartsTrainer, EnasTrainer, ProxylessTrainer, SinglePathTrainer
from retiarii_py.compat.oneshot.enas import ReinforceController, ReinforceField
from retiarii_py.compat.oneshot.random import PathSamplingInputChoice, PathSamplingLayerChoice
from retiarii_py.compat.oneshot.utils import AverageMeterGroup, replace_input_choice, replace_layer_choice
from tests.oneshot.spaces import SPACES, Wiring, loaders, space_of

TRAINERS = [DartsTrainer, ProxylessTrainer, EnasTrainer, SinglePathTrainer]


def trainer_of(kind, model, data, loss=cross_entropy, epochs=1, **keywords):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    reward = [lambda output, y: -loss(output, y)] if issubclass(kind, EnasTrainer) else []
    datasets = [data, data] if kind is SinglePathTrainer else [data]
    keywords = {'batch_size': 16, 'workers': 0, **keywords}
    return kind(model, loss, lambda output, y: {'rows': len(y)}, *reward, optimizer, epochs, *datasets, **keywords)


def data_of(shape):
    return ConcatDataset([loader.dataset for loader in loaders(shape).values()])


@pytest.mark.parametrize('kind', TRAINERS)
def test_a_planted_answer_is_recovered(kind):
    def build():
        return nn.Sequential(
            nn.LayerChoice({'relu': nn.ReLU(), 'tanh': nn.Tanh(), 'soft': nn.Softshrink(1)}, label='op'),
            nn.Linear(4, 1),
        )

    torch.manual_seed(0)
    x = torch.randn(512, 4) * 2
    trainer = trainer_of(kind, space_of(build), TensorDataset(x, x.tanh().sum(1, keepdim=True)), mse_loss, 10)
    trainer.fit()
    assert trainer.export() == {'op': 'tanh'}


@pytest.mark.parametrize('kind', TRAINERS)
@pytest.mark.parametrize('name', ['convolutions', 'wiring'])
def test_the_users_optimizer_trains_the_model_and_the_export_fixes_it(kind, name, tmp_path, caplog):
    make, shape = SPACES[name]
    model = make()
    trainer = trainer_of(kind, model, data_of(shape), log_frequency=2)
    before = model.head.weight.detach().clone()
    with caplog.at_level(logging.INFO, 'nni'):
        trainer.fit()
    assert 'Epoch [1/1] Step [3/' in caplog.text
    assert not torch.equal(before, model.head.weight)
    (file := tmp_path / 'arch.json').write_text(json.dumps(trainer.export()))
    with fixed_arch(file):
        assert make()(torch.randn(2, *shape)).shape == (2, 3)
    torch.save(model, io.BytesIO())


def test_darts_modules_share_alpha_by_label_and_export_as_nni_does():
    trainer = trainer_of(DartsTrainer, Wiring(), data_of((4,)))
    first, second = (module for label, module in trainer.nas_modules if label == 'shared')
    assert first.alpha is second.alpha and list(first.op_choices) == ['0', '1']
    first.alpha.data[1] = dict(trainer.nas_modules)['one'].alpha.data[2] = 1
    assert (trainer.export()['shared'], trainer.export()['one']) == ('1', [2])


def test_the_unrolled_gradient_is_that_of_the_loss_after_a_step():
    torch.manual_seed(0)
    model = space_of(lambda: nn.LayerChoice([nn.Linear(4, 3), nn.Linear(4, 3)])).double()
    trainer = trainer_of(DartsTrainer, model, data_of((4,)), unrolled=True)
    (x, held_out), y = torch.randn(2, 8, 4).double(), torch.randint(3, (8,))
    alpha = model.layers.alpha
    alpha.data = alpha.data.double()
    weights = {name: each for name, each in model.named_parameters() if each is not alpha}
    slopes = torch.autograd.grad(cross_entropy(model(x), y), list(weights.values()), create_graph=True)
    stepped = {name: each - 0.05 * slope for (name, each), slope in zip(weights.items(), slopes, strict=True)}
    [expected] = torch.autograd.grad(cross_entropy(torch.func.functional_call(model, stepped, held_out), y), alpha)
    before = {name: each.clone() for name, each in weights.items()}
    trainer._unrolled_backward(x, y, held_out, y)
    torch.testing.assert_close(alpha.grad, expected, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(weights, before)


def test_a_subclass_can_write_the_controllers_step_itself():
    class Own(EnasTrainer):
        def _train_controller(self, epoch):
            for _ in range(30):
                self._resample()
                reward = dict(self.nas_modules)['one'].sampled == 2
                self.ctrl_optim.zero_grad()
                (self.controller.sample_log_prob * reward).backward()
                self.ctrl_optim.step()

    torch.manual_seed(0)
    trainer = trainer_of(Own, Wiring(), data_of((4,)))
    trainer.fit()
    assert trainer.export()['one'] == 2


def test_a_controller_on_its_own():
    drawn = ReinforceController([ReinforceField('one', 3, True), ReinforceField('any', 40, False)]).resample()
    assert drawn['one'] in range(3) and set(drawn['any']) < set(range(40))


def test_replacing_choices_by_hand():
    def build():
        return nn.LayerChoice([nn.ReLU(), nn.LayerChoice([nn.Tanh(), nn.Identity()], label='inner')], label='outer')

    model, x = space_of(build), torch.tensor([-1.0, 2.0])
    (outer_label, outer), (_, inner) = replace_layer_choice(model, PathSamplingLayerChoice)
    with pytest.raises(RuntimeError, match="Nothing is sampled for 'outer'"):
        model(x)
    outer.sampled, inner.sampled = [0, 1], 1
    assert (outer_label, model(x).tolist(), inner.mask.tolist()) == ('outer', [-1, 4], [False, True])
    choice = dict(replace_input_choice(Wiring(), PathSamplingInputChoice))['one']
    choice.sampled = 2
    assert (choice([1, 2, 3]), len(choice)) == (3, 3)


def test_meters():
    meters = AverageMeterGroup()
    meters.update({'loss': 1})
    meters.update({'loss': torch.tensor(3.0)})
    assert (meters.loss.avg, meters['loss'].val) == (2, 3)
    assert (str(meters), meters.summary()) == ('loss 3.000000 (2.000000)', 'loss: 2.000000')


def test_bad_input():
    with pytest.raises(SpaceError, match='no choice to search'):
        trainer_of(DartsTrainer, torch.nn.Linear(4, 3), data_of((4,)))
    with pytest.raises(ValueError, match='flops_limit'):
        trainer_of(ProxylessTrainer, Wiring(), data_of((4,)), applied_hardware='cortexA76cpu_tflite21')
