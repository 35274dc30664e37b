"""`nni.nas`, the hub and the queries of NNI 2.10. `install()` changes the whole process, so these run scripts."""

import pytest

from retiarii_py.compat.nas_version import version_meant_by
from tests.compat.test_old_scripts import retiarii_run, without_nni  # noqa: F401


@pytest.mark.parametrize(
    ('script', 'model', 'version'),
    [
        ('import nni.retiarii, nni.nas.strategy', '', 2),
        ('from nni.nas import model_wrapper', '', 2),
        ('import nni.nas.nn.pytorch as nn\nnn.ValueChoice([1])', '', 2),
        ('import parts.model', 'from nni.nas.fixed import fixed_arch', 2),
        ('import nni.retiarii\nfrom nni.nas.nn.pytorch import *\nclass ModelSpace: ...\nModelSpace()', '', 2),
        ('import nni.retiarii  # not nni.mutable', '', 2),
        ('import nni.retiarii\nfrom nni.nas.nn.pytorch import *\nclass Net(ModelSpace): ...', '', 3),
        ('import nni.retiarii\nfrom parts import model', 'from .blocks import *', 3),
        ('import nni.retiarii\nfrom nni.nas.experiment import NasExperiment', '', 3),
        ('from nni.nas.hub.pytorch import DARTS', '', 3),
        ('import nni.retiarii, parts.model', 'not Python', 2),
    ],
)
def test_whose_nni_nas_a_program_means(tmp_path, script, model, version):
    (tmp_path / 'parts').mkdir()
    (tmp_path / 'parts/model.py').write_text(model)
    (tmp_path / 'parts/blocks.py').write_text('import nni\nwidth = nni.choice("width", [1])')
    (tmp_path / 'script.py').write_text(script)
    assert version_meant_by([tmp_path / 'script.py']) == version


MIXED = """
    from typing import Optional
    import pytest
    import nni
    import nni.nas.nn.pytorch as nn
    from nni.algorithms.compression.pytorch.pruning import LevelPruner
    from nni.experiment import Experiment, RemoteMachineConfig
    from nni.nas import fixed_arch, model_wrapper, strategy
    from nni.nas.evaluator import FunctionalEvaluator
    from nni.nas.execution.common import Graph
    from nni.nas.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
    from nni.retiarii.converter.graph_gen import GraphConverter
    from nni.retiarii.hub.pytorch.autoformer import MixedClsToken
    from nni.retiarii.nn.pytorch.cell import CellOpFactory, _ListIdentity
    from nni.retiarii.strategy.bruteforce import Sampler, dry_run_for_search_space

    assert Sampler is nni.retiarii.Sampler and not hasattr(nn, '_repr_html_')

    class Unused(GraphConverter):
        graph: Optional[Graph] = None

    @model_wrapper
    class Net(nn.Module):
        def __init__(self, outputs, *others):
            super().__init__()
            self.others = others
            self.act = nn.LayerChoice([nn.ReLU(), nn.Tanh(), nn.GELU()], label='act')

    def score(model_cls):
        from nni.nas.nn.pytorch import Tanh
        assert not isinstance(model_cls(), Graph) and not isinstance(model_cls().act, nn.GELU)
        nni.report_intermediate_result(0.5)
        nni.report_final_result({'default': float(isinstance(model_cls().act, Tanh)), 'loss': 2})

    for engine, platform, spelled in ('py', 'local', '1'), ('base', 'inline', 'layerchoice_act_1'):
        exp = RetiariiExperiment(Net(3, 4), FunctionalEvaluator(score), [], strategy.GridSearch())
        assert exp.get_status() == 'INITIALIZED'
        exp.run(RetiariiExeConfig(platform, engine, max_trial_number=3))
        exp.stop()
        assert exp.export_top_models() == [{'act': spelled}]
        with fixed_arch(exp.export_top_models()[0]):
            assert isinstance(Net(3).act, nn.Tanh)
        exec(exp.export_top_models(formatter='code')[0])
        assert isinstance(_model().act, nn.Tanh) and _model().others == (4,)

        _, best = exp.export_data()
        assert (best.parameter['mutation'], best.value) == ({'act': spelled}, {'default': 1, 'loss': 2})
        assert [job.status for job in exp.list_trial_jobs()] == ['SUCCEEDED', 'SUCCEEDED', 'FAILED']
        assert exp.get_trial_job(best.trialJobId).finalMetricData[0].data == best.value
        reported = [(each.type, each.data) for each in exp.get_job_metrics()['2']]
        assert reported == [('PERIODICAL', 0.5), ('FINAL', best.value)]
        assert exp.get_job_statistics()[0] == {'trialJobStatus': 'SUCCEEDED', 'trialJobNumber': 2}
        assert exp.get_experiment_profile()['params']['maxTrialNumber'] == 3
        assert exp.get_experiment_metadata(exp.id)['status'] == exp.get_status() == 'DONE'

    for use in Unused, LevelPruner, MixedClsToken, _ListIdentity, lambda: Graph.nodes:
        with pytest.raises(ImportError, match='not supported by retiarii_py'):
            use()
    with pytest.raises(ImportError):
        from nni.nas import model_wraper
"""


def test_mixed_spellings_beside_nni3(scripts):
    pytest.importorskip('nni')
    retiarii_run(scripts, scripts.write(MIXED))


def test_mixed_spellings_without_nni(scripts, without_nni):  # noqa: F811
    retiarii_run(scripts, scripts.write(MIXED))
    assert 'needs NNI 3.0' in retiarii_run(scripts, '--nas', 3, scripts.write(MIXED), returncode=1)


def test_the_flag_overrides_the_rule(scripts):
    pytest.importorskip('nni')
    script = scripts.write('import nni.retiarii, nni.nas\nprint(hasattr(nni.nas, "__file__"))')
    assert 'True' in retiarii_run(scripts, '--nas', 3, script)


def test_the_spaces_of_the_hub_build_their_candidates(scripts):
    pytest.importorskip('nni')
    script = scripts.write("""
        import pickle, random, torch
        import nni.retiarii.hub.pytorch as hub
        from nni.nas.hub.pytorch.nasnet import DARTS
        from nni.retiarii import fixed_arch
        from retiarii_py import InvalidMutation
        from retiarii_py.mutators import SearchSpace
        from retiarii_py.profiler import on_meta

        assert DARTS is hub.DARTS
        rng = random.Random(0)

        def draw(space):
            while True:
                try:
                    sample = space.walk(lambda decision: decision.draw(rng))
                    space.source.outline(sample)
                    return sample
                except InvalidMutation:
                    pass

        small = dict(width=(8, 16), num_cells=(3, 4))
        for cls, arguments, size, classes in [
            (hub.ENAS, small, 32, 10),
            (hub.NasBench101, dict(num_stacks=1, num_modules_per_stack=1), 32, 10),
            (hub.NasBench201, dict(num_modules_per_stack=1), 32, 10),
            (hub.ProxylessNAS, {}, 64, 1000),
            (hub.MobileNetV3Space, {}, 64, 1000),
            (hub.ShuffleNetSpace, dict(channel_search=True), 224, 1000),
            (hub.AutoformerSpace, dict(search_depth=(1, 2), img_size=32, num_classes=10), 32, 10),
        ]:
            with on_meta():
                space = cls(**arguments)
            with fixed_arch(draw(SearchSpace(space))):
                assert cls(**arguments).eval()(torch.ones(1, 3, size, size)).shape == (1, classes)
        published = DARTS.load_searched_model('darts-v2')
        assert sum(weight.numel() for weight in published.parameters()) == 3_349_342
        deeper_than_its_space = hub.MobileNetV3Space.load_searched_model('mobilenetv3-small-100')
        assert sum(weight.numel() for weight in deeper_than_its_space.parameters()) == 2_542_856

        # A stage of one cell changes the layers of the next.
        from nni.retiarii.hub.pytorch.nasnet import NDSStageDifferentiable
        from retiarii_py import strategy, to_plain_torch

        search = strategy.DARTS(mutation_hooks=[NDSStageDifferentiable.mutate])
        search.attach_model(hub.NDS(['skip_connect'], 'loose_end', 2, (4, 8), num_cells=(3, 4, 6), dataset='cifar'))
        x = torch.randn(2, 3, 8, 8)
        for depth in 3, 4, 6:
            candidate = search.model.inherit(search.model.resample({'depth': depth}))
            torch.testing.assert_close(candidate(x), search.model.eval()(x))
        assert b'retiarii_py' not in pickle.dumps(to_plain_torch(candidate))
    """)
    retiarii_run(scripts, script)


def test_a_space_of_the_hub_is_searched(scripts):
    pytest.importorskip('nni')
    script = scripts.write("""
        import torch
        import nni.retiarii.evaluator.pytorch as pl
        from nni.retiarii import evaluator, fixed_arch, strategy
        from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
        from nni.retiarii.hub.pytorch import DARTS

        from nni.nas.evaluator.pytorch.lightning import _ClassificationModule
        assert _ClassificationModule is pl.ClassificationModule

        def score(model_cls):
            return model_cls()(torch.ones(2, 3, 8, 8)).shape[1]

        space = DARTS(width=4, num_cells=3)
        exp = RetiariiExperiment(space, evaluator.FunctionalEvaluator(score), [], strategy.Random())
        exp.run(RetiariiExeConfig('local', max_trial_number=1))
        assert exp.trials[0].metric == 10

        data = pl.DataLoader(torch.utils.data.TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4)), batch_size=4)
        training = pl.Classification(train_dataloaders=data, val_dataloaders=data, max_epochs=1)
        exp = RetiariiExperiment(space, training, [], strategy.DARTS())
        exp.run(RetiariiExeConfig(execution_engine='oneshot', max_trial_number=1))
        with fixed_arch(exp.export_top_models()[0]):
            assert DARTS(width=8, num_cells=5, auxiliary_loss=True).eval()(torch.ones(1, 3, 32, 32)).shape == (1, 10)
    """)
    retiarii_run(scripts, script)
