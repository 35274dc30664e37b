"""What `profile` counts, explains and refuses."""

import json
import pickle
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retiarii_py.profiler import MemoryProfiler, largest_batch, on_meta, profile
from tests.profiler.models import Lambda, MiB, cnn, figures, meta

IMAGES = meta(64, 3, 64, 64)


def test_a_linear_layer_by_hand():
    result = profile(nn.Linear(4096, 4096, bias=False), meta(8, 4096), optimizer='adam', gpu='L40S')
    weight, batch, loss, cublas = 64 * MiB, 8 * 4096 * 4, 512, 8519680
    # The weight, its gradient, two moments and the root of the second.
    assert result.peak_allocated == 5 * weight + batch + loss + 2 * cublas
    assert result.peak_reserved == 5 * weight + 20 * MiB + 2 * MiB
    assert (result.params, result.flops) == (4096**2, 2 * 8 * 4096**2)
    assert result.step_flops == 2 * result.flops  # the input needs no gradient
    assert result.notes == ()


@pytest.mark.parametrize(
    ('optimizer', 'state', 'copies'),
    [
        ('sgd', 1, 3),
        ('adamw', 2, 5),
        (torch.optim.SGD, 0, 2),
        (torch.optim.AdamW, 2, 5),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), 3, 6),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9, weight_decay=0.1), 1, 4),
        (lambda parameters: torch.optim.AdamW(parameters, fused=True), 2, 4),
        (lambda parameters: torch.optim.AdamW(parameters, foreach=False), 2, 4.75),
    ],
)
def test_optimizers(optimizer, state, copies):
    with on_meta():
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
    result, weights = profile(model, meta(1, 4096), optimizer=optimizer, gpu='L40S'), 256 * MiB
    assert result.breakdown['optimizer state'] == pytest.approx(state * weights, abs=100)
    assert result.peak_allocated - 2 * 8519680 == pytest.approx(copies * weights, abs=MiB)


def test_inference_has_no_gradients_and_no_state():
    training, inference = profile(cnn(), IMAGES), profile(cnn(), IMAGES, training=False)
    assert inference.breakdown['gradients'] == inference.breakdown['optimizer state'] == 0
    assert inference.peak_allocated < training.peak_allocated
    assert inference.step_flops == inference.flops == training.flops


@pytest.mark.parametrize('where', ['cpu', 'meta'])
def test_targets_that_the_loss_closes_over_are_counted(where):
    labels = torch.zeros(64, 64, 64, dtype=torch.long, device=where)
    result = profile(nn.Conv2d(3, 21, 1), IMAGES, loss=lambda y: F.cross_entropy(y, labels))
    assert result.breakdown['inputs'] == IMAGES.nbytes + labels.nbytes


def test_parameters_that_share_a_storage_count_once():
    flat = torch.zeros(2, 16, 16)
    model = Lambda(lambda self, x: x @ self.a @ self.b, a=nn.Parameter(flat[0]), b=nn.Parameter(flat[1]))
    assert profile(model, meta(4, 16)).breakdown['weights'] == flat.nbytes + 17 * 16 * 4


def test_the_explanation_adds_up():
    result = profile(cnn(), IMAGES)
    rows = result.by_module()
    assert sum(result.breakdown.values()) == result.peak_reserved
    assert sum(row['params'] for row in rows.values()) == result.params
    assert sum(row['flops'] for row in rows.values()) == result.flops
    assert sum(row['at_peak'] for row in rows.values()) == result.peak_reserved - result.breakdown['allocator slack']
    assert rows['1']['activations'] == 64 * 16 * 64 * 64 * 4 + 2 * 16 * 4
    for word in ('weights', 'gradients', 'optimizer state', 'activations', 'temporaries', 'slack', 'By module'):
        assert word in str(result)


def test_the_timeline_is_json_and_holds_the_peak():
    result = profile(cnn(), IMAGES)
    points = json.loads(json.dumps(result.timeline(points=20)))
    assert len(points) <= 20
    assert max(point['allocated'] for point in points) == result.peak_allocated
    assert {'forward', 'backward'} <= {point['phase'] for point in points}


def test_fits_releases_the_cache():
    model = nn.Sequential(*(nn.Linear(1024 * width, 1024 * (width + 1)) for width in range(1, 4)))
    result = profile(model, meta(32768, 1024), training=False)
    assert result.fits(result.peak_reserved)
    assert result.fits(result.peak_reserved - 100 * MiB)
    assert not result.fits(result.peak_allocated - 1)
    assert result.fits('80GiB') is True
    with pytest.raises(ValueError, match='8GiB'):
        result.fits('plenty')


@pytest.mark.parametrize('form', [torch.contiguous_format, torch.channels_last])
def test_largest_batch_is_the_edge(form):
    def images(batch):
        return meta(batch, 3, 64, 64).contiguous(memory_format=form)

    model = cnn()
    batch = largest_batch(model, images(4), '1GiB')
    assert batch == largest_batch(model, images, '1GiB')
    assert profile(model, images(batch)).fits('1GiB')
    assert not profile(model, images(batch + 1)).fits('1GiB')


def test_largest_batch_at_the_extremes():
    assert largest_batch(cnn(), IMAGES, '1MiB') == 0
    with pytest.raises(ValueError, match='no batch dimension'):
        largest_batch(cnn(), torch.zeros(()), '1GiB')
    with pytest.raises(ValueError, match='does not grow'):
        largest_batch(Lambda(lambda self, x: self.linear(x)), lambda batch: meta(1, 16), '1GiB')


def test_the_profiler_travels_without_its_data():
    profiler = MemoryProfiler(torch.zeros(64, 3, 64, 64), loss=lambda y: y.sum(), optimizer='sgd')
    packed = cloudpickle.dumps(profiler)
    result = pickle.loads(packed)(cnn())
    assert len(packed) < 10_000
    assert figures(result) == figures(profile(cnn(), IMAGES, **profiler.keywords))
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_inputs_may_depend_on_the_sample():
    profiler = MemoryProfiler(lambda sample: meta(sample['batch'], 3, 64, 64))
    assert figures(profiler.for_sample({'batch': 64})(cnn())) == figures(profile(cnn(), IMAGES))
    with pytest.raises(TypeError, match='for_sample'):
        profiler(cnn())


@pytest.mark.parametrize(
    ('keywords', 'error', 'words'),
    [
        ({'optimizer': 'lion'}, ValueError, "'sgd', 'adam', 'adamw'"),
        ({'optimizer': torch.optim.SGD(cnn().parameters())}, TypeError, 'function from parameters'),
        ({'optimizer': lambda parameters: None}, TypeError, 'must return an optimizer'),
        ({'precision': 'half'}, ValueError, "'fp16'"),
        ({'gpu': 'A1O0'}, ValueError, 'did you mean'),
        ({'training': 'no'}, TypeError, 'True or False'),
        ({'loss': 'mse'}, TypeError, 'function'),
        ({'loss': lambda y: y}, ValueError, r'shape \(64, 10\)'),
        ({'optimiser': 'sgd'}, TypeError, "did you mean 'optimizer'"),
        ({'inputs': (64, 3, 64, 64)}, TypeError, 'torch.empty'),
    ],
)
def test_bad_settings(keywords, error, words):
    with pytest.raises(error, match=words):
        MemoryProfiler(**{'inputs': IMAGES, **keywords})(cnn())


def test_a_class_is_not_a_model():
    with pytest.raises(TypeError, match='the class Linear'):
        profile(nn.Linear, IMAGES)


def test_the_example_in_the_docs_runs(capsys):
    page = (Path(__file__).parents[2] / 'docs' / 'profiler.md').read_text()
    exec(page.split('```python')[1].split('```')[0], {})
    *_, fits, batch = capsys.readouterr().out.split()
    assert (fits == 'True') == (int(batch) >= 16)
