"""Models of torchvision and Hugging Face, and what an L40S measured for some."""

import pytest
import torch

from benchmarks import memory_accuracy
from retiarii_py.profiler import on_meta, profile
from tests.profiler.models import meta

IDS = torch.full((4, 128), 5)
TEXT = {'input_ids': IDS, 'attention_mask': torch.ones_like(IDS), 'labels': IDS.clone()}


@pytest.mark.filterwarnings('ignore:The default weight initialization')
@pytest.mark.parametrize(
    'name', ['regnet_y_400mf', 'convnext_tiny', 'inception_v3', 'shufflenet_v2_x0_5', 'mobilenet_v3_small', 'swin_v2_t']
)
def test_torchvision_against_its_published_figures(name):
    models = pytest.importorskip('torchvision').models
    weights = models.get_model_weights(name).DEFAULT
    side = weights.transforms().crop_size[0]
    with on_meta():
        model = models.get_model(name)
    training, inference = (profile(model, meta(4, 3, side, side), training=mode) for mode in (True, False))
    assert training.params == weights.meta['num_params']
    assert inference.flops / 4 / 2e9 == pytest.approx(weights.meta['_ops'], rel=0.02)
    assert training.breakdown['optimizer state'] == 8 * training.params  # auxiliary heads learn too
    assert training.notes == ()


def build(task, kind, **config):
    transformers = pytest.importorskip('transformers')
    with on_meta():
        return getattr(transformers, f'AutoModelFor{task}').from_config(
            transformers.AutoConfig.for_model(kind, **config)
        )


@pytest.mark.parametrize(
    ('task', 'kind', 'config'),
    [
        ('MaskedLM', 'bert', {}),
        ('CausalLM', 'gpt2', {}),
        ('CausalLM', 'llama', {'num_key_value_heads': 8}),
        ('CausalLM', 'mixtral', {}),
        ('CausalLM', 'gpt_neo', {'attention_types': [[['global', 'local'], 1]]}),
        ('Seq2SeqLM', 't5', {'decoder_start_token_id': 0}),
        ('ImageClassification', 'vit', {}),
    ],
)
def test_hugging_face(task, kind, config):
    model = build(task, kind, num_hidden_layers=2, **config)
    inputs = {'pixel_values': meta(4, 3, 224, 224), 'labels': IDS[:, 0]} if kind == 'vit' else TEXT
    full, mixed = (profile(model, inputs, precision=precision) for precision in ('fp32', 'bf16'))
    assert full.params == model.num_parameters()
    assert full.breakdown['optimizer state'] == 8 * full.params
    assert full.step_flops == pytest.approx(3 * full.flops, rel=0.05)
    assert (mixed.flops, mixed.notes) == (full.flops, ())


def test_padding_and_gradient_checkpointing_change_the_figure():
    model = build('CausalLM', 'llama', num_hidden_layers=8, hidden_size=256, intermediate_size=512, vocab_size=64)
    plain = profile(model, TEXT, precision='bf16')
    padded = profile(model, {**TEXT, 'attention_mask': torch.ones_like(IDS).tril(100)}, precision='bf16')
    model.gradient_checkpointing_enable()
    checkpointed = profile(model, TEXT, precision='bf16')
    assert checkpointed.breakdown['activations'] < plain.breakdown['activations'] < padded.breakdown['activations']
    assert checkpointed.step_flops > plain.step_flops


@pytest.mark.skipif(not memory_accuracy.DATA.is_dir(), reason='the L40S measurements are not beside the checkout')
def test_accuracy_on_an_l40s():
    pytest.importorskip('torchvision')
    pytest.importorskip('transformers')
    names = ['resnet50', 'mobilenet_v2', 'convnext_tiny', 'vit_b_16', 'hf_albert_base', 'hf_llama_m']
    errors = memory_accuracy.report_peaks(memory_accuracy.read(memory_accuracy.DATA / 'peaks.csv', names), verbose=True)
    for counter, (median, tail) in {'allocated': (0.01, 0.05), 'reserved': (0.04, 0.15)}.items():
        assert errors[counter][0] <= median and errors[counter][1] <= tail
