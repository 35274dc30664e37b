import copy
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from retiarii_py.checkpoint import apply_plan, fit_to_memory
from retiarii_py.profiler import profile
from tests.checkpoint.models import (
    BODIES,
    WIDTH,
    Looping,
    Stack,
    Untraceable,
    assert_same_training,
    step,
    tightest,
)

SCALE = 1.0


def pair(model, *inputs, **keywords):
    reference = copy.deepcopy(model)
    return apply_plan(model, tightest(model, *inputs, **keywords)), reference


@pytest.mark.parametrize('kind', [Stack, Untraceable, Looping])
@pytest.mark.parametrize('body', BODIES)
def test_training_and_evaluation_are_unchanged(kind, body):
    planned, reference = pair(kind(body))

    assert_same_training(planned, reference)
    assert_same_training(planned.eval(), reference.eval())
    assert [block.calls for block in planned.blocks] == [block.calls for block in reference.blocks]


@pytest.mark.parametrize('first', [nn.ReLU(inplace=True), nn.Dropout(0.2, inplace=True), nn.LeakyReLU(0.1, True)])
def test_layers_that_start_in_place_and_are_recomputed_many_times(first):
    blocks = [nn.Sequential(first, nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, momentum=None)) for _ in range(8)]
    planned, reference = pair(nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks))
    calls = []
    planned[1][1].register_forward_hook(lambda *call: calls.append(1))

    assert_same_training(planned, reference, [torch.randn(8, WIDTH)])
    assert len(calls) > 2
    assert planned[1][2].num_batches_tracked == 1


def test_spectral_norm_and_lazy_layers():
    def build():
        torch.manual_seed(0)
        spectral = [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm] * 3
        layers = [layer for wrap in spectral for layer in (wrap(nn.Linear(WIDTH, WIDTH)), nn.GELU())]
        return nn.Sequential(nn.LazyLinear(WIDTH), *layers)

    planned, reference = apply_plan(build(), tightest(build())), build()

    assert_same_training(planned, reference)


@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_autocast_and_a_second_backward(kind):
    results = []
    for model in pair(kind(), precision='bf16'):
        torch.manual_seed(0)
        with torch.autocast('cpu', torch.bfloat16):
            loss = model(torch.randn(8, WIDTH)).float().sum() + model(torch.randn(8, WIDTH)).float().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        results.append(([parameter.grad for parameter in model.parameters()], model.state_dict()))

    assert_close(*results)


def scaled(block, x):
    return block.branch(x) * block.config.scale


class Annealed(Stack):
    rate = 1.0

    def forward(self, x):
        return super().forward(x) * SCALE * self.rate


@pytest.fixture(scope='module')
def annealed_plan():
    return tightest(Annealed(scaled))


@pytest.mark.parametrize(
    'change',
    [
        lambda model, patch: setattr(model.blocks[0].dropout, 'p', 0.6),
        lambda model, patch: setattr(model.blocks[0].config, 'scale', 3.0),
        lambda model, patch: setattr(model.blocks[0], 'body', BODIES[0]),
        lambda model, patch: patch.setattr(sys.modules[__name__], 'SCALE', 2.0),
        lambda model, patch: patch.setattr(Annealed, 'rate', 2.0),
        lambda model, patch: model.blocks[1].register_forward_hook(lambda module, args, output: output * 2),
        lambda model, patch: model.blocks[1].eval(),
        lambda model, patch: model.stem.requires_grad_(False),
    ],
)
@pytest.mark.filterwarnings('ignore:The checkpointing plan cuts inside')
def test_changes_between_steps_take_effect(change, monkeypatch, annealed_plan):
    reference = Annealed(scaled)
    planned = apply_plan(copy.deepcopy(reference), annealed_plan)
    assert_same_training(planned, reference)
    change(planned, monkeypatch)
    change(reference, monkeypatch)

    assert_same_training(planned, reference)


def test_a_forward_that_hands_tensors_to_outside_code_keeps_doing_so():
    collected = []

    class Collecting(Stack):
        def forward(self, x):
            collected.append(super().forward(x))
            return collected[-1]

    planned, _ = pair(Collecting())
    for _ in range(2):
        collected.clear()
        output = planned(torch.randn(8, WIDTH))
        assert len(collected) == 1 and collected[0] is output


@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_the_result_is_still_the_model(kind):
    model = kind()
    planned, reference = pair(model)
    file = io.BytesIO()
    torch.save(planned, file)
    file.seek(0)

    assert isinstance(planned, kind) and planned.head is model.head
    for twin in (copy.deepcopy(planned), pickle.loads(pickle.dumps(planned)), torch.load(file, weights_only=False)):
        assert type(twin) is type(planned) and twin.head is not model.head
        assert_same_training(twin, copy.deepcopy(reference))
    x = torch.randn(8, WIDTH, dtype=torch.float64)
    assert_close(step(planned.double(), x), step(reference.double(), x))
    with torch.inference_mode():
        assert torch.equal(planned.eval().predict(x), reference.eval().predict(x))


@pytest.mark.parametrize('name', ['densenet', 'mobilenet_v3_small', 'shufflenet_v2_x0_5'])
def test_torchvision(name):
    models = pytest.importorskip('torchvision.models')
    model = models.DenseNet(8, (3, 4), 16) if name == 'densenet' else models.get_model(name)
    x = torch.empty(256, 3, 224, 224, device='meta')
    planned = fit_to_memory(copy.deepcopy(model), x, profile(model, x).peak_allocated * 0.75)

    assert_same_training(planned, model, [torch.randn(2, 3, 64, 64)])


@pytest.mark.parametrize('name', ['GPT2LMHeadModel', 'LlamaForCausalLM', 'BertForSequenceClassification'])
def test_hugging_face(name):
    kind = getattr(pytest.importorskip('transformers'), name)
    sizes = {'hidden_size': 32, 'intermediate_size': 128, 'num_hidden_layers': 4, 'num_attention_heads': 2}
    model = kind(kind.config_class(vocab_size=50, **sizes))
    planned, reference = pair(model, {'input_ids': torch.ones(512, 128, dtype=torch.long)})

    assert_same_training(planned, reference, [{'input_ids': torch.randint(50, (3, 9))}])
