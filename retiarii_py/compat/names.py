"""Where each name of `nni.retiarii` lives now, or what replaces it.

A module's entry maps a module of this package to the names taken from it, or to `ALL` for its whole `__all__`.
"""

from typing import TypeAlias

Homes: TypeAlias = dict[str, str]

ALL = '*'

_MUTATORS = {'mutators': 'Mutator Sampler', 'space': 'InvalidMutation'}
_SERIALIZER = {'space': 'model_wrapper trace', 'space.serializer': 'basic_unit serialize serialize_cls'}
_NN = {'nn': ALL, 'compat.helpers': 'ChoiceOf MaybeChoice ValueChoiceX'}
_LIGHTNING = {'evaluator.lightning': ALL}
_EXPERIMENT = {
    'compat.experiment': 'RetiariiExperiment',
    'compat.helpers': 'preprocess_model',
    'experiment': 'RetiariiExeConfig',
    'experiment.debugging': 'debug_mutated_model',
}
_STRATEGIES = {'strategy': ALL, 'compat.helpers': 'BaseStrategy'}
_STRATEGY_MODULES = ('base', 'bruteforce', 'evolution', 'oneshot', 'rl', 'tpe_strategy')

MODULES: dict[str, Homes] = {
    '': {
        'mutators': 'Model ModelStatus Mutation Mutator Sampler',
        'space': 'InvalidMutation fixed_arch model_wrapper',
        'space.serializer': 'basic_unit serialize serialize_cls',
        'evaluator': 'Evaluator',
    },
    'evaluator': {'evaluator': 'Evaluator FunctionalEvaluator', **_LIGHTNING},
    'evaluator.functional': {'evaluator': 'Evaluator FunctionalEvaluator'},
    'evaluator.pytorch': _LIGHTNING,
    'evaluator.pytorch.lightning': _LIGHTNING,
    'execution': {},
    'execution.utils': {'compat.helpers': 'get_mutation_dict _unpack_if_only_one'},
    'experiment': _EXPERIMENT,
    'experiment.config': {'experiment': 'RetiariiExeConfig'},
    'experiment.pytorch': _EXPERIMENT,
    'fixed': {'space': 'fixed_arch no_fixed_arch'},
    'graph': {'mutators': 'Model ModelStatus Mutation', 'evaluator': 'Evaluator'},
    'mutator': _MUTATORS,
    **dict.fromkeys(('nn', 'nn.pytorch'), _NN),
    **{f'nn.pytorch.{name}': _NN for name in ('api', 'cell', 'component', 'hypermodule', 'nasbench101', 'nn')},
    'nn.pytorch.mutator': {'mutators': 'ManyChooseManyMutator extract_mutation_from_pt_module'},
    'oneshot': {'compat.oneshot': ALL},
    'oneshot.interface': {'compat.oneshot.interface': ALL},
    'oneshot.pytorch': {'compat.oneshot': ALL},
    **{
        f'oneshot.pytorch.{name}': {f'compat.oneshot.{name}': ALL}
        for name in ('darts', 'enas', 'proxyless', 'random', 'utils')
    },
    'oneshot.pytorch.strategy': _STRATEGIES,
    'serializer': _SERIALIZER,
    'strategy': _STRATEGIES,
    **{f'strategy.{name}': _STRATEGIES for name in _STRATEGY_MODULES},
    'utils': {
        'space': 'ContextStack ModelNamespace NoContextError get_current_context',
        'space.inheritance': 'original_state_dict_hooks',
    },
}
"""By path under `nni.retiarii`."""

_NO_CODE = (
    'No code is generated: a candidate is your own class, built inside `with fixed_arch(sample):`. '
    'For its graph, use retiarii_py.profiler.fx.symbolic_trace.'
)
_NO_GRAPH = 'There is no graph to edit. Subclass retiarii_py.ModuleMutator, which edits modules, or use nn.LayerChoice.'
_NO_ENGINE = (
    "Every search runs on the 'py' engine. To decide what it tries, subclass retiarii_py.strategy.Strategy and "
    'implement ask() and tell().'
)
_NO_CGO = "Use the 'py' engine, which packs trials on a GPU, with the evaluators of nni.retiarii.evaluator.pytorch."
_NO_TENSORFLOW = 'Only PyTorch is supported: use the module named pytorch beside it.'
_NO_SUPERMODULES = 'Use the one-shot strategies, such as retiarii_py.strategy.DARTS, which build the supernet.'

GONE_MODULES = {
    **dict.fromkeys(('codegen', 'converter'), _NO_CODE),
    **dict.fromkeys(('operation', 'operation_def'), _NO_GRAPH),
    **dict.fromkeys(('execution', 'integration', 'integration_api', 'trial_entry', 'strategy.utils'), _NO_ENGINE),
    **dict.fromkeys(('evaluator.pytorch.cgo', 'execution.cgo_engine', 'execution.logical_optimizer'), _NO_CGO),
    **dict.fromkeys(('evaluator.tensorflow', 'experiment.tensorflow', 'nn.tensorflow'), _NO_TENSORFLOW),
    'hub': 'Use nni.nas.hub.pytorch of NNI 3.0 (pip install nni==3.0). RetiariiExperiment takes its spaces.',
    'nn.pytorch.mutation_utils': 'For a choice of your own, write a module that holds nn.LayerChoice or ValueChoice.',
    'oneshot': _NO_SUPERMODULES,
    'strategy.local_debug_strategy': "Use debug_mutated_model, or RetiariiExeConfig('inline').",
}
"""The advice for a path, and for what lies under it and is not in `MODULES`."""

GONE_NAMES = {
    **dict.fromkeys(('Edge', 'Graph', 'IllegalGraphError', 'Node', 'Operation'), _NO_GRAPH),
    **dict.fromkeys(
        ('process_inline_mutation', 'process_evaluator_mutations', 'NasBench101Mutator'),
        'Use extract_mutation_from_pt_module(space, evaluator), which gives the mutators of both.',
    ),
    **dict.fromkeys(
        (
            *('budget_exhausted', 'get_execution_engine', 'is_stopped_exec', 'list_models'),
            *('query_available_resources', 'set_execution_engine', 'submit_models', 'wait_models'),
        ),
        _NO_ENGINE,
    ),
    **{
        f'{engine}EngineConfig': "Set config.execution_engine to the string 'py' or 'oneshot'."
        for engine in ('Base', 'Benchmark', 'Cgo', 'Oneshot', 'Py')
    },
    **{
        f'{method}LightningModule': _NO_SUPERMODULES
        for method in ('Darts', 'Enas', 'GumbelDarts', 'Proxyless', 'RandomSampling')
    },
}
