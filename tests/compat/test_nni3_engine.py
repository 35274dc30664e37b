"""NNI 3's strategies on our engine."""

# ruff: noqa: E402

import pytest
import torch

nni = pytest.importorskip('nni')

from nni.nas import strategy
from nni.nas.evaluator import FunctionalEvaluator
from nni.nas.nn.pytorch import ModelSpace, MutableLinear
from nni.nas.space import ModelStatus, RawFormatModelSpace, SimplifiedModelSpace
from nni.nas.strategy import middleware
from nni.tools.nnictl.config_utils import Experiments

from retiarii_py import RetiariiExperiment, SampleError
from retiarii_py.compat.nni3 import NasExperiment, RetiariiEngine
from retiarii_py.profiler import MemoryProfiler


class Wide(ModelSpace):
    def __init__(self):
        super().__init__()
        self.fixed = torch.nn.Linear(1, 1)
        self.layer = MutableLinear(1, nni.choice('width', [1, 2, 3, 4, 5, 6]))

    def forward(self, x):
        return self.layer(self.fixed(x))


def width(model, offset=0, fails=None):
    nni.report_intermediate_result(0.5)
    assert model.layer.out_features != fails
    nni.report_final_result(model.layer.out_features + offset)


def space_of(**arguments):
    return SimplifiedModelSpace.from_model(Wide(), FunctionalEvaluator(width, **arguments))


def drive(driver, space, config):
    engine = RetiariiEngine(space, config)
    try:
        driver(space, engine)
        engine.wait_models()
    finally:
        engine.shutdown()
    return engine


@pytest.mark.parametrize(
    'make',
    [
        lambda: strategy.Random(seed=0),
        lambda: strategy.GridSearch(),
        lambda: strategy.RegularizedEvolution(population_size=2, sample_size=2, mutation_prob=0.5, seed=0),
        lambda: strategy.TPE(),
    ],
)
def test_each_strategy_gets_its_results_and_the_store_has_them(make, make_config):
    driver = make()
    offset = nni.choice('offset', [0, 0.5]) if isinstance(driver, strategy.TPE) else nni.uniform('offset', 0, 0.5)
    engine = drive(driver, space_of(offset=offset), make_config(max_trial_number=3))
    models, trials = (
        engine.list_models(ModelStatus.Trained),
        RetiariiExperiment.load(engine.experiment.directory).trials,
    )
    assert [(model.sample, model.metric) for model in models] == [(trial.sample, trial.metric) for trial in trials]
    assert len(models) == 3 and all(model.metrics.intermediates == [0.5] for model in models)
    assert all(model.metric == model.sample['width'] + model.sample['offset'] for model in models)
    assert next(driver.list_models()).metric == max(trial.metric for trial in trials)


def test_a_rejection_gives_its_budget_back_and_a_failure_does_not(make_config):
    config = make_config(max_trial_number=3, profiler=MemoryProfiler(torch.empty(2, 1)))
    config.cost_filter = lambda cost: cost.params != 2 + 2 * 3
    engine = drive(strategy.GridSearch(shuffle=False), space_of(fails=2), config)
    assert [model.status.value for model in engine.list_models()] == ['trained', 'failed', 'invalid', 'trained']


def test_middleware_that_repeats_and_retries(make_config):
    repeating = middleware.Chain(strategy.GridSearch(shuffle=False), middleware.MultipleEvaluation(2))
    engine = drive(repeating, space_of(), make_config(max_trial_number=4))
    assert [trial.metric for trial in engine.experiment.trials] == [1, 1, 2, 2]
    assert [model.metric for model in repeating.list_models()] == [2, 1]


def test_the_raw_format_keeps_the_weights(make_config):
    model = Wide()
    evaluator = FunctionalEvaluator(lambda frozen: nni.report_final_result(frozen.fixed.bias.item()))
    engine = drive(strategy.Random(), RawFormatModelSpace.from_model(model, evaluator), make_config(max_trial_number=2))
    assert [each.metric for each in engine.list_models()] == [model.fixed.bias.item()] * 2


def test_a_model_of_another_space_is_refused(make_config):
    space = space_of()
    engine, stranger = RetiariiEngine(space, make_config()), space.default()
    stranger.sample = {'width': 99}
    try:
        with pytest.raises(SampleError, match='width'):
            engine.submit_models(stranger)
        with pytest.raises(ValueError, match='frozen'):
            engine.submit_models(space)
    finally:
        engine.shutdown()


def test_an_error_of_the_run_reaches_the_strategy(make_config):
    with pytest.raises(ValueError, match='config.profiler'):
        drive(strategy.Random(), space_of(), make_config(memory_limit='1GiB'))


def test_a_strategy_that_starts_over_is_answered_from_the_store(make_config):
    space = space_of()
    state = drive(strategy.GridSearch(shuffle=False), space, make_config(max_trial_number=2)).state_dict()
    engine = RetiariiEngine(space, make_config(max_trial_number=3))
    engine.load_state_dict(state)
    strategy.GridSearch(shuffle=False)(space, engine)
    engine.shutdown()
    assert [trial.metric for trial in engine.experiment.trials] == [1, 2, 3]
    assert [model.metric for model in engine.list_models(ModelStatus.Trained)] == [1, 2, 3]


@pytest.mark.parametrize('name', ['Random', 'RegularizedEvolution'])
def test_a_strategys_checkpoint_loads(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Experiments.__init__, '__defaults__', (str(tmp_path),))  # NNI's list of experiments
    for budget in (2, 3):
        exp = NasExperiment(Wide(), FunctionalEvaluator(width), getattr(strategy, name)(), id='search')
        exp.config.max_trial_number, exp.config.experiment_working_directory = budget, tmp_path
        exp.retiarii_config.training_service.platform = 'inline'
        exp.run_or_resume()
        exp.stop()
    assert len({trial.metric for trial in exp.retiarii.trials}) == len(exp.retiarii.trials) == 3


def test_one_import_moves_a_nas_experiment_here(scripts):
    scripts.environment['HOME'] = str(scripts.directory)
    output = scripts.run("""
        import os, nni, torch
        from nni.nas import strategy
        from nni.nas.evaluator import FunctionalEvaluator
        from nni.nas.nn.pytorch import ModelSpace, MutableLinear
        from retiarii_py.compat.nni3 import NasExperiment

        class Net(ModelSpace):
            def __init__(self):
                super().__init__()
                self.layer = MutableLinear(1, nni.choice('width', [1, 2, 3, 4]))

        def evaluate(model):
            nni.report_final_result({'default': model.layer.out_features, 'pid': os.getpid()})

        exp = NasExperiment(Net(), FunctionalEvaluator(evaluate), strategy.Random(seed=0))
        exp.run(8081)
        trials = exp.retiarii.trials
        assert sorted(trial.metric for trial in trials) == [1, 2, 3, 4]
        assert len({trials[0].metrics['pid'], trials[1].metrics['pid'], os.getpid()}) == 3
        assert [sample['width'] for sample in exp.export_top_models(4, formatter='dict')] == [4, 3, 2, 1]
        exp.retiarii.report('report.html')
    """)
    assert 'Traceback' not in output and 'width' in (scripts.directory / 'report.html').read_text()
