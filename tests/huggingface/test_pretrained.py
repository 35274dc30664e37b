"""Spaces that load pretrained weights. The checkpoints are tiny ones that the tests save."""

import inspect
import pickle

import pytest
import torch

from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    current_trial,
    fixed_arch,
    load_weights,
    model_wrapper,
    nn,
    resumable,
    save_weights,
    strategy,
)
from retiarii_py.errors import MetricError, SpaceError, StoreError
from retiarii_py.evaluator import HuggingFace
from retiarii_py.evaluator.reporting import RunningTrial, TrialPruned, running
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import on_meta
from tests.conftest import ROOT
from tests.programs import assert_searches_worked, run_here


@model_wrapper
def mlp(outputs=2):
    width = nn.ValueChoice([4, 8])
    extra = [nn.Tanh()] * nn.ModelParameterChoice([0, 1], label='extra')
    return torch.nn.Sequential(nn.Linear(3, width), *extra, nn.Linear(width, outputs))


@pytest.mark.parametrize(('space', 'outputs'), [(lambda: mlp, 2), (lambda: mlp(5), 5)])
def test_a_function_is_a_space(make_config, space, outputs):
    def score(model_cls):
        model = model_cls()
        save_weights(model)
        return len(model) + model[0].out_features

    exp = RetiariiExperiment(space(), FunctionalEvaluator(score), strategy=strategy.GridSearch())
    exp.run(make_config())
    assert sorted(trial.metric for trial in exp.trials) == [6, 7, 10, 11]
    assert exp.export_top_models() == [{'extra': 1, 'model_1': 8}]
    [best] = exp.export_top_models(formatter='instance')
    assert type(best) is torch.nn.Sequential and best[-1].out_features == outputs
    assert b'retiarii' not in pickle.dumps(best)
    exp.resume(exp.directory)


def test_a_function_must_return_a_module():
    with pytest.raises(SpaceError, match='must return a module'):
        model_wrapper(lambda: None)()


def test_a_function_may_use_a_module_from_outside_but_not_edit_it():
    base = torch.nn.Sequential(torch.nn.ReLU())

    def extended(model):
        return model.append(nn.LayerChoice([nn.ReLU(), nn.Tanh()]))

    assert len(SearchSpace(model_wrapper(lambda: extended(torch.nn.Sequential(base)))).decisions) == 1
    with pytest.raises(SpaceError, match=r'gets from outside \(base\)'):
        SearchSpace(model_wrapper(lambda: extended(base)))
    with pytest.raises(SpaceError, match=r'gets from outside \(base\)'):
        SearchSpace(model_wrapper(torch.no_grad()(lambda: extended(base))))
    with pytest.raises(SpaceError, match=r'gets from outside \(argument 1\)'):
        model_wrapper(extended)(torch.nn.Sequential())


@pytest.mark.parametrize('assign', [False, True])
def test_weights_loaded_into_the_space_are_not_lost_in_silence(recwarn, assign):
    space = mlp().double()
    space(torch.ones(1, 3, dtype=torch.float64)).sum().backward()
    RetiariiExperiment(space, FunctionalEvaluator(len), strategy=strategy.Random())
    assert not recwarn
    space.load_state_dict(mlp().state_dict(), assign=assign)
    with pytest.warns(UserWarning, match="'0.weight' of this Sequential was loaded"):
        RetiariiExperiment(space, FunctionalEvaluator(len), strategy=strategy.Random())


def test_no_weights_are_lost_in_an_argument_or_by_a_move_to_meta(recwarn):
    backbone = torch.nn.Linear(2, 2)
    space = model_wrapper(lambda first: nn.Sequential(first, mlp()))(backbone)
    torch.nn.init.ones_(backbone.weight)
    space[1].to('meta')
    experiment = RetiariiExperiment(space, FunctionalEvaluator(len), strategy=strategy.Random())
    assert experiment.space.build(experiment.space.nearest({}))[0].weight.sum() == 4
    assert not recwarn


@model_wrapper
def probe(file):
    backbone = torch.nn.Linear(32, 32)
    backbone.load_state_dict(torch.load(file))
    drawn = torch.nn.Linear(32, 2).requires_grad_(False)
    return torch.nn.Sequential(backbone, drawn, nn.Linear(2, nn.ValueChoice([1], label='outputs')))


@model_wrapper
class Probe(torch.nn.Sequential):
    def __init__(self, file):
        super().__init__(*probe(file))


@pytest.mark.parametrize(
    ('space', 'changed', 'whole', 'is_part'),
    [
        (probe, '0.bias', None, True),
        (probe, '0.weight', False, False),
        (probe, '0.bias', True, False),
        (Probe, '0.bias', None, False),
        (Probe, '0.bias', False, True),
    ],
)
def test_only_changed_tensors_are_saved(make_config, tmp_path, space, changed, whole, is_part):
    torch.save(torch.nn.Linear(32, 32).state_dict(), tmp_path / 'backbone.pt')

    def train(model_cls):
        model = model_cls()
        for _ in resumable(range(2), model):
            model.get_parameter(changed).data[0] += 1
        save_weights(torch.nn.DataParallel(model).state_dict(), whole=whole)
        torch.save(model.state_dict(), tmp_path / 'trained.pt')
        return 1

    exp = RetiariiExperiment(space(tmp_path / 'backbone.pt'), FunctionalEvaluator(train), strategy=strategy.Random())
    exp.run(make_config())
    [trial] = exp.trials
    with fixed_arch(trial.sample):
        rebuilt = space(tmp_path / 'backbone.pt')
    load_weights(rebuilt, trial.directory)
    [best] = exp.export_top_models(formatter='instance')
    for model in best, rebuilt:
        torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / 'trained.pt'), rtol=0, atol=0)
    saved = torch.load(trial.directory / 'weights.pt')
    if not is_part:
        torch.nn.DataParallel(best).load_state_dict(saved)
    else:
        assert 'module.0.weight' not in saved[1]
        with pytest.raises(TypeError):
            best.load_state_dict(saved, strict=False)
        torch.save(torch.nn.Linear(32, 32).state_dict(), tmp_path / 'backbone.pt')
        with pytest.raises(StoreError, match='not those that it was trained with'):
            exp.export_top_models(formatter='instance')


@pytest.mark.parametrize(('whole', 'warnings'), [(None, 1), (False, 0)])
def test_a_class_that_saves_frozen_weights_is_told_how_not_to(
    make_config, tmp_path, monkeypatch, recwarn, whole, warnings
):
    @model_wrapper
    class Frozen(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Linear(99, 99).requires_grad_(False), nn.Linear(99, nn.ValueChoice([1, 2])))
            self[0].load_state_dict(torch.load(tmp_path / 'backbone.pt'))

    torch.save(torch.nn.Linear(99, 99).state_dict(), tmp_path / 'backbone.pt')
    monkeypatch.setattr('retiarii_py.experiment.weights._LARGE_FILE', 1000)
    evaluator = FunctionalEvaluator(lambda model_cls: save_weights(model_cls(), whole) or 1)
    RetiariiExperiment(Frozen(), evaluator, strategy=strategy.GridSearch()).run(make_config())
    assert sum('whole=False' in str(each.message) for each in recwarn) == warnings


def save_untrained(model_cls):
    save_weights(model_cls())
    return float(current_trial()._optimize_mode == 'minimize')


def test_a_worker_knows_how_its_trial_saves_and_what_is_better(make_config, tmp_path):
    torch.save(torch.nn.Linear(32, 32).state_dict(), tmp_path / 'backbone.pt')
    search = strategy.Random(optimize_mode='minimize')
    exp = RetiariiExperiment(probe(tmp_path / 'backbone.pt'), FunctionalEvaluator(save_untrained), strategy=search)
    exp.run(make_config('local'))
    [trial] = exp.trials
    assert trial.metric == 1 and '0.weight' not in torch.load(trial.directory / 'weights.pt')[1]


@pytest.fixture
def bert(tmp_path):
    transformers = pytest.importorskip('transformers')
    sizes = {
        'vocab_size': 600,
        'hidden_size': 32,
        'num_hidden_layers': 2,
        'num_attention_heads': 2,
        'intermediate_size': 32,
    }
    transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).save_pretrained(tmp_path / 'bert')
    return tmp_path / 'bert'


@model_wrapper
def lora(folder):
    import peft
    import transformers

    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rank = nn.ModelParameterChoice([2, 4], label='rank')
    return peft.get_peft_model(base, peft.LoraConfig(task_type='SEQ_CLS', r=rank))


def make_trainer(model_cls, **settings):
    import transformers

    data = [{'input_ids': [index, index + 1, 3], 'labels': index % 2} for index in range(8)]
    defaults = {
        'per_device_train_batch_size': 2,
        'learning_rate': 0.01,
        'save_strategy': 'no',
        'eval_strategy': 'epoch',
    }
    arguments = transformers.TrainingArguments(use_cpu=True, disable_tqdm=True, **defaults | settings)
    return transformers.Trainer(model_init=model_cls, args=arguments, train_dataset=data, eval_dataset=data)


def described(model):
    return {name: (each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()}


@pytest.mark.parametrize('options', [{}, {'dtype': torch.bfloat16, 'num_hidden_layers': 1, 'num_labels': 5}])
def test_a_weightless_build_reads_no_checkpoint_and_is_silent(bert, capfd, options):
    from transformers import AutoModelForSequenceClassification, BertForMaskedLM

    for cls in AutoModelForSequenceClassification, BertForMaskedLM:
        real = cls.from_pretrained(bert, **options)
        (bert / 'model.safetensors').rename(bert / 'away')
        capfd.readouterr()
        with on_meta():
            weightless = cls.from_pretrained(bert, **options)
        assert capfd.readouterr() == ('', '')
        assert described(weightless) == described(real) and not weightless.training
        assert weightless.get_input_embeddings().weight.is_meta
        (bert / 'away').rename(bert / 'model.safetensors')


def test_a_weightless_build_can_add_tokens(bert):
    from transformers import BertForMaskedLM

    def with_more_tokens():
        model = BertForMaskedLM.from_pretrained(bert)
        model.resize_token_embeddings(601, 8)
        return model

    with on_meta():
        weightless = with_more_tokens()
    assert described(weightless) == described(with_more_tokens())


@pytest.mark.filterwarnings('error::UserWarning')
def test_timm_loads_nothing_in_a_weightless_build():
    pytest.importorskip('torchvision')
    with on_meta():
        timm = pytest.importorskip('timm')
        model = timm.create_model('resnet10t', pretrained=True, pretrained_cfg_overlay={'file': 'absent.pt'})
    assert model.fc.weight.is_meta
    with pytest.raises(FileNotFoundError):
        timm.create_model('resnet10t', pretrained=True, pretrained_cfg_overlay={'file': 'absent.pt'})


def test_a_lora_search(bert, make_config, tmp_path, monkeypatch):
    peft = pytest.importorskip('peft')
    monkeypatch.chdir(tmp_path)

    def seeded_trainer(model_cls):
        assert not inspect.signature(model_cls).parameters
        trainers.append((make_trainer(model_cls), current_trial().seed))
        return trainers[-1][0]

    trainers = []
    exp = RetiariiExperiment(lora(bert), HuggingFace(seeded_trainer), strategy=strategy.GridSearch())
    exp.run(make_config())
    assert exp.optimize_mode == 'minimize' and all(trainer.args.seed == seed for trainer, seed in trainers)
    trial = min(exp.trials, key=lambda trial: trial.metric)
    assert len(trial.intermediate_metrics) == 3 and trial.metrics['eval_loss'] == trial.intermediate_metrics[-1]
    assert (trial.directory / 'weights.pt').stat().st_size < (bert / 'model.safetensors').stat().st_size / 3

    [best] = exp.export_top_models(formatter='instance')
    assert isinstance(best, peft.PeftModel)
    trained = trainers[trial.id - 1][0].model
    torch.testing.assert_close(best.state_dict(), trained.state_dict(), rtol=0, atol=0)  # with its random pooler


@pytest.mark.parametrize(
    'settings',
    [
        {},
        {
            'eval_strategy': 'steps',
            'eval_steps': 3,
            'save_strategy': 'steps',
            'save_steps': 3,
            'load_best_model_at_end': True,
        },
    ],
)
def test_a_paused_trainer_ends_as_one_that_ran_through(bert, tmp_path, monkeypatch, settings):
    pytest.importorskip('peft')
    monkeypatch.chdir(tmp_path)
    space = SearchSpace(lora(bert))

    def attempt(name, stop_after=None):
        curve = []
        (tmp_path / name).mkdir(exist_ok=True)
        trial = RunningTrial(
            1, {}, tmp_path / name, 7, 'run', lambda value: curve.append(value) or len(curve) == stop_after
        )
        with running(trial):
            result = HuggingFace(make_trainer, **settings).evaluate(lambda: space.build({'rank': 2}))
        return curve, result['default']

    through = attempt('through')
    for stop_after in 1, 2:
        with pytest.raises(TrialPruned):
            attempt('paused', stop_after)
    assert attempt('paused') == through


def test_a_tensorboard_log_stays_and_names_its_trial(bert, make_config, tmp_path, monkeypatch):
    pytest.importorskip('peft')
    pytest.importorskip('tensorboardX')
    monkeypatch.chdir(tmp_path)
    evaluator = HuggingFace(make_trainer, report_to='tensorboard', max_steps=1)
    exp = RetiariiExperiment(lora(bert), evaluator, strategy=strategy.GridSearch())
    exp.run(make_config(max_trial_number=1))
    log = b''.join(file.read_bytes() for file in (exp.trials[0].directory / 'tensorboard').iterdir())
    assert b'{"trial_id": 1, "sample.rank": 2}' in log and b'eval/loss' in log


def test_an_error_rate_is_minimized():
    modes = [HuggingFace(make_trainer, name).optimize_mode for name in ('eval_wer', 'logloss', 'f1', 'pearson')]
    assert modes == ['minimize', 'minimize', 'maximize', 'maximize']


def test_a_wrong_metric_is_named(bert, tmp_path, monkeypatch):
    pytest.importorskip('peft')
    monkeypatch.chdir(tmp_path)
    with fixed_arch({'rank': 2}), pytest.raises(MetricError, match="no 'eval_accuracy', only .*eval_loss"):
        HuggingFace(make_trainer, metric='accuracy').evaluate(lambda: lora(bert))


def test_a_trainer_that_has_trained_is_not_trained_again(bert, tmp_path, monkeypatch):
    pytest.importorskip('peft')
    monkeypatch.chdir(tmp_path)

    def trained(model_cls):
        trainer = make_trainer(model_cls)
        trainer.state.global_step = 1
        return trainer

    with fixed_arch({'rank': 2}), pytest.raises(ValueError, match='has trained already'):
        HuggingFace(trained).evaluate(lambda: lora(bert))


def test_the_example_on_a_real_model(tmp_path, monkeypatch, capfd):
    pytest.importorskip('peft')
    transformers = pytest.importorskip('transformers')
    try:
        transformers.AutoModel.from_pretrained('sentence-transformers/all-MiniLM-L6-v2')
    except OSError as error:
        pytest.skip(f'The pretrained model cannot be downloaded: {error}')
    run_here(ROOT / 'examples' / 'lora_search.py', tmp_path, monkeypatch)
    assert_searches_worked(tmp_path)
    [directory] = (tmp_path / 'retiarii-runs').iterdir()
    assert all(trial.cost for trial in RetiariiExperiment.load(directory).trials)
    assert max(file.stat().st_size for file in directory.rglob('weights.pt')) < 10 << 20  # of 90 MiB
    assert (directory / 'adapter' / 'adapter_model.safetensors').is_file()
