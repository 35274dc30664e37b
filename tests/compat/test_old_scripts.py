"""`install()` changes the whole process, so these run scripts."""

import json
import textwrap

import pytest

from retiarii_py import RetiariiExperiment
from retiarii_py.evaluator import Evaluator
from tests.conftest import ROOT

MODEL = """
    import nni.retiarii.nn.pytorch as nn
    from nni.retiarii import model_wrapper

    @model_wrapper
    class Net(nn.Module):
        def __init__(self, outputs):
            super().__init__()
            self.body = nn.LayerChoice([nn.Linear(8, nn.ValueChoice([4, 2_000_000])), nn.Identity()])
            self.head = nn.Linear(4, outputs)

        def forward(self, x):
            return self.head(self.body(x)[:, :4])
"""
SEARCH = """
    import json, os, sys
    import nni
    import nni.retiarii.strategy as strategy
    from nni import report_intermediate_result
    from nni.retiarii.evaluator import FunctionalEvaluator
    from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
    from nni.retiarii.nn.pytorch import ValueChoice
    from model import Net

    @nni.trace
    class Settings:
        def __init__(self, rate):
            self.rate = rate

    def evaluate(model_cls, settings):
        facts = [nni.get_sequence_id(), nni.get_trial_id(), nni.get_experiment_id()]
        with open(os.path.join(os.environ['NNI_OUTPUT_DIR'], 'facts.json'), 'w') as file:
            json.dump([*facts, nni.get_current_parameter()['mutation_summary']], file)
        report_intermediate_result(model_cls().head.out_features)
        nni.report_final_result({'default': settings.rate})

    evaluator = FunctionalEvaluator(evaluate, settings=Settings(ValueChoice([1, 2], label='rate')))
    exp = RetiariiExperiment(Net(3), evaluator, [], strategy.GridSearch())
    config = RetiariiExeConfig('local')
    config.max_trial_number = int(sys.argv[2])
    config.training_service.use_active_gpu = False
    exp.run(config)
    exp.stop()
    print('best', exp.export_top_models(formatter='dict')[0]['rate'])
"""


def retiarii_run(scripts, *arguments, returncode=0):
    process = scripts.start('-m', 'retiarii_py', 'run', *arguments)
    output, _ = process.communicate(timeout=240)
    assert process.returncode == returncode, output
    return output


def only_run(scripts):
    (directory,) = (scripts.directory / 'retiarii-runs').iterdir()
    return RetiariiExperiment.load(directory)


@pytest.fixture
def without_nni(scripts):
    """Hides an installed NNI from the scripts and their workers."""
    (folder := scripts.directory / 'hidden').mkdir()
    (folder / 'nni.py').write_text('raise ModuleNotFoundError("No module named nni", name="nni")')
    scripts.environment['PYTHONPATH'] += f':{folder}'


@pytest.fixture
def search(scripts):
    (scripts.directory / 'project').mkdir()
    scripts.write(MODEL, 'project/model.py')
    return scripts.write(SEARCH, 'project/search.py')


def test_an_old_script_runs_beside_an_installed_nni(scripts, search):
    pytest.importorskip('nni')
    assert 'best 2' in retiarii_run(scripts, search, '--trials', 2)
    run = only_run(scripts)
    assert [(trial.metric, trial.intermediate_metrics) for trial in run.trials] == [(1, [3]), (2, [3])]
    trial = run.trials[1]
    assert json.loads((trial.directory / 'facts.json').read_text()) == [1, '2', run.directory.name, trial.sample]


def test_a_memory_limit_is_added_and_outlives_a_resume(scripts, search, without_nni):
    retiarii_run(scripts, '--memory-limit', '100MiB', '--input', '16x8', search, '--trials', 1)
    first = only_run(scripts)
    assert [trial.cost.params for trial in first.trials] == [51]
    retiarii_run(scripts, '--resume', first.directory, search, '--trials', 4)
    statuses = [trial.status for trial in only_run(scripts).trials]
    assert statuses == ['succeeded'] * 2 + ['rejected'] * 2 + ['succeeded'] * 2


@pytest.mark.parametrize(
    ('arguments', 'message', 'returncode'),
    [
        (['nowhere.py'], 'there is no file nowhere.py', 2),
        (['-m', 'no.where'], 'there is no file no/where.py', 2),
        (['--input', '3y4', 'script.py'], "'3y4' is not a shape", 2),
        (['--memory-limit', 'lots', 'script.py'], 'lots', 2),
        (['--precision', 'bf16', 'script.py'], '--precision needs --input', 2),
        (['--resume', 'nowhere', 'script.py'], 'nowhere', 1),
        (['script.py', 'exit'], '', 7),
        (['script.py', '--resume'], 'line 3, in <module>\n    raise KeyError(sys.argv[1:])', 1),
    ],
)
def test_command_line_faults(scripts, without_nni, arguments, message, returncode):
    scripts.write("import sys\nif sys.argv[1] == 'exit': sys.exit(7)\nraise KeyError(sys.argv[1:])")
    output = retiarii_run(scripts, *arguments, returncode=returncode)
    assert message in output and 'runpy' not in output


def test_a_module_runs_and_the_processes_that_it_spawns_have_the_old_names(scripts, without_nni):
    (scripts.directory / 'project').mkdir()
    scripts.write('import nni', 'project/__init__.py')
    scripts.write('def show():\n    import nni\n    print("trial", nni.get_trial_id())', 'project/parts.py')
    main = """
        import multiprocessing
        from .parts import show

        if __name__ == '__main__':
            multiprocessing.get_context('spawn').Process(target=show).start()
    """
    scripts.write(main, 'project/main.py')
    assert retiarii_run(scripts, '-m', 'project.main') == 'trial STANDALONE\n'


def test_every_old_name_resolves_and_the_rest_name_a_replacement(scripts, without_nni):
    pytest.importorskip('pytorch_lightning')
    scripts.run("""
        import importlib, sys
        import pytest
        import retiarii_py
        retiarii_py.compat.install()
        retiarii_py.compat.install()
        import nni
        from nni.retiarii.evaluator import FunctionalEvaluator
        assert 'pytorch_lightning' not in sys.modules and FunctionalEvaluator is retiarii_py.FunctionalEvaluator

        for path in retiarii_py.compat.names.MODULES:
            exec(f'from nni.retiarii.{path} import *'.replace('. ', ' '), {})
        from nni.retiarii.strategy.utils import get_targeted_model
        assert nni.trace(sys.modules['pytorch_lightning'].Trainer) is retiarii_py.evaluator.Trainer
        from nni.nas.pytorch.utils import AverageMeterGroup
        assert AverageMeterGroup is nni.retiarii.oneshot.pytorch.utils.AverageMeterGroup
        assert nni.retiarii.submit_models is nni.nas.execution.api.submit_models
        assert nni.retiarii.nn.pytorch.Conv2d is retiarii_py.nn.Conv2d
        assert (nni.get_trial_id(), nni.get_current_parameter()) == ('STANDALONE', None)
        nni.report_final_result(1)

        for path in retiarii_py.compat.names.NAS_MODULES:
            exec(f'from nni.nas.{path} import *'.replace('. ', ' '), {})

        for statement, replacement in {
            'from nni.retiarii.hub.pytorch import DARTS as gone': 'pip install',
            'from nni.nas.hub.pytorch.nasnet import NDS as gone': 'pip install',
            'from nni.retiarii import converter; gone = converter.convert_to_graph': 'fixed_arch',
            'from nni.retiarii.codegen import model_to_pytorch_script as gone': 'fixed_arch',
            'from nni.retiarii.graph import Node as gone': 'ModuleMutator',
            'from nni.retiarii.execution import set_execution_engine as gone': 'Strategy',
            'from nni.retiarii.evaluator.pytorch.cgo.evaluator import Classification as gone': "'py' engine",
            'from nni.retiarii import json_dumps as gone': 'json',
            'from nni import Experiment as gone': 'RetiariiExperiment',
        }.items():
            exec(statement)
            with pytest.raises(ImportError, match=replacement):
                gone()

        from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
        with pytest.raises(ValueError, match="'ray'"):
            RetiariiExeConfig('remote')
        with pytest.raises(TypeError, match='--resume'):
            RetiariiExperiment.resume('abcd1234')
    """)


def test_a_script_for_the_base_engine_runs_with_one_warning(scripts, without_nni):
    model = """
        import nni.retiarii.nn.pytorch as nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.factor = nn.ValueChoice([2, 3])
                self.offset = nn.ValueChoice([10, 20])

            def forward(self, x):
                return x * self.factor() + self.offset
    """
    scripts.write(model, 'model.py')
    output = scripts.run("""
        import retiarii_py.compat; retiarii_py.compat.install()
        from nni.retiarii import evaluator, strategy
        from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
        from model import Net

        exp = RetiariiExperiment(Net(), evaluator.FunctionalEvaluator(lambda cls: cls()(1)), [], strategy.GridSearch())
        config = RetiariiExeConfig('local')
        config.execution_engine = 'base'
        exp.run(config)
    """)
    assert output.count('Warning') == 1
    assert [trial.metric for trial in only_run(scripts).trials] == [12, 22, 13, 23]


def test_the_rest_of_an_installed_nni_works_as_before(scripts):
    pytest.importorskip('nni')
    output = scripts.run("""
        import retiarii_py.compat; retiarii_py.compat.install()
        import nni
        from nni.common.serializer import is_traceable
        from nni.nas.evaluator.pytorch import DataLoader

        assert nni.__version__ == '3.0' and nni.choice('a', [1, 2]).default() == 1
        assert is_traceable(DataLoader([1, 2], batch_size=2))
        assert nni.load(nni.dump(DataLoader([1, 2], batch_size=2))).batch_size == 2
        nni.report_final_result(0.75)
    """)
    assert 'Final result: 0.75' in output


def test_lightning_with_traced_objects(scripts, without_nni):
    pytest.importorskip('pytorch_lightning')
    script = textwrap.dedent(MODEL).replace('2_000_000', '6') + textwrap.dedent("""
        import nni, torch
        import nni.retiarii.evaluator.pytorch.lightning as pl
        from nni.retiarii import serialize, strategy
        from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment

        data = serialize(torch.utils.data.TensorDataset, torch.randn(16, 8), torch.arange(16) % 3)
        evaluator = pl.Classification(
            criterion=nn.CrossEntropyLoss, optimizer=nni.trace(torch.optim.SGD), max_epochs=1, gpus=0,
            train_dataloader=pl.DataLoader(data, batch_size=nn.ValueChoice([4, 8])),
            val_dataloaders=nni.trace(torch.utils.data.DataLoader)(data, batch_size=8),
        )
        config = RetiariiExeConfig('local')
        config.max_trial_number = 2
        RetiariiExperiment(Net(3), trainer=evaluator, strategy=strategy.Random()).run(config)
    """)
    retiarii_run(scripts, '--memory-limit', '1GiB', scripts.write(script))
    assert [(trial.status, trial.cost is None) for trial in only_run(scripts).trials] == [('succeeded', False)] * 2


def test_the_example(scripts, without_nni):
    pytest.importorskip('sklearn')
    assert 'Net(' in retiarii_run(scripts, ROOT / 'examples' / 'nni2_script.py', '--trials', 1)
    assert only_run(scripts).trials[0].metric > 0.2


def test_a_helper_called_execute_does_not_replace_an_evaluate_of_the_users():
    class Percent(Evaluator):
        def evaluate(self, model_cls):
            return 100 * self._execute(model_cls)

    class Half(Percent):
        def _execute(self, model_cls):
            return 0.5

    class Negated(Half):
        def evaluate(self, model_cls):
            return -super().evaluate(model_cls)

    assert (Half().evaluate(None), Negated().evaluate(None)) == (50, -50)
