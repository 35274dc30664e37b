"""Where each name of NNI 2 lives now, or what replaces it.

A module's entry maps a module of this package, or another of NNI's, to the names taken from it, or to `ALL` for its
whole `__all__`.
"""

from typing import TypeAlias

Homes: TypeAlias = dict[str, str]

ALL = '*'

_MUTATORS = {'mutators': 'Mutator Sampler', 'space': 'InvalidMutation'}
_GRAPH = {'mutators': 'Model ModelStatus Mutation', 'evaluator': 'Evaluator'}
_UTILS = {
    'space': 'ContextStack ModelNamespace NoContextError get_current_context',
    'space.inheritance': 'original_state_dict_hooks',
}
_EXECUTION_UTILS = {'compat.helpers': 'get_mutation_dict unpack_if_only_one _unpack_if_only_one'}
_EXECUTION = {'compat.execution': ALL}
_HUB = {
    'nni.retiarii.hub.pytorch': 'AmoebaNet AutoformerSpace DARTS ENAS MobileNetV3Space NASNet NDS NasBench101 '
    'NasBench201 PNAS ProxylessNAS ShuffleNetSpace'
}
_HUB_CELLS = {'nn': 'AutoActivation NasBench101Cell NasBench201Cell'}
_SERIALIZER = {'space': 'model_wrapper trace', 'space.serializer': 'basic_unit serialize serialize_cls'}
_NN = {'nn': ALL, 'compat.helpers': 'ChoiceOf MaybeChoice ValueChoiceX'}
_LIGHTNING = {'evaluator.lightning': ALL}
_EXPERIMENT = {
    'compat.experiment': 'RetiariiExperiment debug_mutated_model',
    'compat.helpers': 'preprocess_model',
    'experiment': 'RetiariiExeConfig',
}
_STRATEGIES = {'strategy': ALL, 'compat.helpers': 'BaseStrategy'}
_STRATEGY_MODULES = ('base', 'bruteforce', 'evolution', 'oneshot', 'rl', 'tpe_strategy')

MODULES: dict[str, Homes] = {
    '': {
        'mutators': 'Model ModelStatus Mutation Mutator Sampler',
        'space': 'InvalidMutation fixed_arch model_wrapper',
        'space.serializer': 'basic_unit serialize serialize_cls',
        'evaluator': 'Evaluator',
        **_EXECUTION,
    },
    'evaluator': {'evaluator': 'Evaluator FunctionalEvaluator', **_LIGHTNING},
    'evaluator.functional': {'evaluator': 'Evaluator FunctionalEvaluator'},
    'evaluator.pytorch': _LIGHTNING,
    'evaluator.pytorch.lightning': _LIGHTNING,
    **dict.fromkeys(('execution', 'execution.api'), _EXECUTION),
    'execution.utils': _EXECUTION_UTILS,
    'experiment': _EXPERIMENT,
    'experiment.config': {'experiment': 'RetiariiExeConfig'},
    'experiment.config.experiment_config': {'experiment': 'RetiariiExeConfig'},
    'experiment.pytorch': _EXPERIMENT,
    'fixed': {'space': 'fixed_arch no_fixed_arch'},
    'graph': _GRAPH,
    'hub': _HUB,
    'hub.pytorch.modules': _HUB_CELLS,
    **{f'hub.pytorch.modules.{name}': _HUB_CELLS for name in ('autoactivation', 'nasbench101', 'nasbench201')},
    'hub.pytorch.utils.fixed': {'compat.hub': ALL},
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
    'strategy.utils': {'compat.strategy_utils': ALL},
    'utils': _UTILS,
}
"""By path under `nni.retiarii`."""


def _joined(*parts: Homes) -> Homes:
    modules = dict.fromkeys(module for part in parts for module in part)
    return {module: ' '.join(part[module] for part in parts if module in part) for module in modules}


NAS_MODULES: dict[str, Homes] = {
    **MODULES,
    '': _joined(MODULES[''], _UTILS, _EXECUTION_UTILS),
    'evaluator.evaluator': {'evaluator': 'Evaluator'},
    'execution': _joined(_GRAPH, _EXECUTION_UTILS, _EXECUTION),
    'execution.common': _joined(_GRAPH, _EXECUTION_UTILS),
    'execution.common.graph': _GRAPH,
    'execution.common.utils': _EXECUTION_UTILS,
    'execution.pytorch': {},
    **dict.fromkeys(('mutable', 'mutable.mutator'), _MUTATORS),
    **{f'nn.pytorch.{name}': _NN for name in ('choice', 'layers', 'repeat')},
    'pytorch.utils': {'compat.oneshot.utils': 'AverageMeter AverageMeterGroup to_device to_list'},  # until NNI 2.8
    'strategy.hpo': _STRATEGIES,
    'utils': _joined(_UTILS, _SERIALIZER),
    'utils.misc': _UTILS,
    'utils.serializer': _SERIALIZER,
}
"""By path under the `nni.nas` of NNI 2.9 and 2.10."""

BORROWED = _joined(
    _MUTATORS,
    _GRAPH,
    _UTILS,
    _SERIALIZER,
    {
        'compat.execution': 'budget_exhausted is_stopped_exec list_models query_available_resources submit_models '
        'wait_models',
        'compat.strategy_utils': 'dry_run_for_formatted_search_space dry_run_for_search_space filter_model '
        'get_targeted_model',
        'compat.helpers': 'BaseStrategy ValueChoiceX get_mutation_dict',
        'compat.oneshot.interface': 'BaseOneShotTrainer',
        'mutators': 'extract_mutation_from_pt_module',
        'nn': 'InputChoice LayerChoice NasBench101Cell Placeholder ValueChoice',
    },
)
"""Names that NNI's modules imported from each other, and that scripts therefore found in them. Any module has these."""
OLDER_NAMES = {
    f'_{name}': name
    for name in ('AccuracyWithLogits', 'ClassificationModule', 'RegressionModule', 'SupervisedLearningModule')
}
"""What a name is called now, in the same module."""

OTHER_MODULES = (
    *('algorithms', 'assessor', 'common', 'compression', 'experiment', 'feature_engineering', 'parameter_expressions'),
    *('recoverable', 'runtime', 'smartparam', 'tools', 'trial', 'tuner', 'typehint', 'utils', 'version'),
)
"""The rest of NNI 2. Where an installed NNI lacks one of these or its submodules, it can be imported but not used."""
OTHER_NAMES = (
    *('ClassArgsValidator', 'Experiment', 'NoMoreTrialError', 'dump', 'enable_global_logging', 'load'),
    *('get_default_framework', 'set_default_framework', 'silence_stdout'),
    *('dispatcher_env_vars', 'shortcut_framework', 'shortcut_module'),
)
_OTHER_HOMES: dict[str, Homes] = {
    'nni.common.serializer': {'compat.trial_api': 'trace'},
    'nni.trial': {
        'compat.trial_api': 'get_current_parameter get_experiment_id get_next_parameter get_sequence_id get_trial_id '
        'report_final_result report_intermediate_result'
    },
}

NOT_RETIARII = 'It is a part of NNI outside Retiarii. For a search, use RetiariiExperiment and RetiariiExeConfig.'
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
_NO_OWN_CHOICE = 'For a choice of your own, write a module that holds nn.LayerChoice or ValueChoice.'
_NO_BASE_TRAINERS = 'Use Classification, or a FunctionalEvaluator.'
_NO_TENSORFLOW = 'Only PyTorch is supported: use the module named pytorch beside it.'
_NO_SUPERMODULES = 'Use the one-shot strategies, such as retiarii_py.strategy.DARTS, which build the supernet.'

GONE_MODULES = {
    **dict.fromkeys(('codegen', 'converter', 'debug_configs'), _NO_CODE),
    **dict.fromkeys(('execution.pytorch.codegen', 'execution.pytorch.converter'), _NO_CODE),
    **dict.fromkeys(('operation', 'operation_def', 'execution.common.graph_op', 'execution.pytorch.op_def'), _NO_GRAPH),
    **dict.fromkeys(('execution', 'integration', 'integration_api', 'trial_entry'), _NO_ENGINE),
    **dict.fromkeys(('experiment.config.engine_config', 'strategy._rl_impl'), _NO_ENGINE),
    'execution.pytorch.cgo': _NO_CGO,
    **dict.fromkeys(('evaluator.pytorch.cgo', 'execution.cgo_engine', 'execution.logical_optimizer'), _NO_CGO),
    **dict.fromkeys(
        ('evaluator.tensorflow', 'experiment.tensorflow', 'hub.tensorflow', 'nn.tensorflow'), _NO_TENSORFLOW
    ),
    'hub.pytorch': "The hub's spaces come from NNI 3.0: pip install 'retiarii-py[nni]'.",
    'benchmarks': 'Look the sample up in a FunctionalEvaluator.',
    **dict.fromkeys(('pytorch', 'tensorflow'), 'It is the NAS interface of NNI 1. Use nni.retiarii.nn.pytorch.'),
    **dict.fromkeys(('nn.pytorch.mutation_utils', 'nn.pytorch.utils'), _NO_OWN_CHOICE),
    'evaluator.pytorch.base': _NO_BASE_TRAINERS,
    'oneshot': _NO_SUPERMODULES,
    **dict.fromkeys(
        ('strategy.debug', 'strategy.local_debug_strategy'), "Use debug_mutated_model, or RetiariiExeConfig('inline')."
    ),
}
"""The advice for a path under either package, and for what lies under it and has no home."""

GONE_NAMES = {
    **dict.fromkeys(('Edge', 'Graph', 'GraphData', 'IllegalGraphError', 'Node', 'Cell'), _NO_GRAPH),
    **dict.fromkeys(('Operation', 'PyTorchOperation', 'TensorFlowOperation'), _NO_GRAPH),
    **dict.fromkeys(('GraphConverterWithShape', 'convert_to_graph', 'model_to_pytorch_script'), _NO_CODE),
    **dict.fromkeys(('Experiment', 'ExperimentConfig', 'RunMode', 'dump', 'launcher', 'load'), NOT_RETIARII),
    **dict.fromkeys(('ConfigBase', 'GPUDevice', 'RemoteConfig', 'TrainingServiceConfig'), NOT_RETIARII),
    **dict.fromkeys(('PyTorchImageClassificationTrainer', 'PyTorchMultiModelTrainer'), _NO_BASE_TRAINERS),
    **dict.fromkeys(('json_dump', 'json_dumps', 'json_load', 'json_loads'), "For a sample, use Python's json."),
    **dict.fromkeys(
        (
            *('DebugEvaluator', 'MetricData', 'STATE_DICT_PY_MAPPING', 'STATE_DICT_PY_MAPPING_PARTIAL', 'import_'),
            *('get_importable_name', 'get_init_parameters_or_fail', 'get_module_name', 'get_mutation_summary'),
            *('is_basic_unit', 'is_model_wrapped', 'mutation_dict_to_summary', 'reset_uid', 'uid'),
            *('Individual', 'ReductionType', 'TPESampler', 'create_cell_op_candidates', 'generate_stub_file'),
            *('grid_generator', 'init_execution_engine_config', 'preprocess_cell_inputs', 'random_generator'),
            *('validate_cache', 'write_cache', 'CellOpFactory', 'Choice', 'Mutable', 'ParameterSpec', 'Translatable'),
            *('ValueType', 'generate_new_label', 'get_fixed_value', 'is_traceable', 'is_wrapped_with_trace'),
            *('_DefaultPostprocessor', '_ListIdentity', '_RandomSampler', '_RecorderSampler', '_check_dataloader'),
            *('_check_wrapped', '_copy_class_wrapper_attributes', '_expand_nested_trace_kwargs', '_group_by_label'),
            *('_get_ee_config_class', '_group_by_label_and_type', '_is_all_equal', '_is_traceable_object'),
            *('_torchscript_patch', '_valuechoice_codegen', '_valuechoice_staticmethod_helper', 'shortcut_framework'),
            *('Traceable', 'get_fixed_dict', 'transparent_serialize', 'version_larger_equal'),
        ),
        "It served NNI's own engines and serializer.",
    ),
    **dict.fromkeys(
        (
            *('EvaluatorValueChoiceLeafMutator', 'EvaluatorValueChoiceMutator', 'InputChoiceMutator'),
            *('LayerChoiceMutator', 'NasBench101Mutator', 'ParameterChoiceLeafMutator', 'ParameterChoiceMutator'),
            *('RepeatMutator', 'ValueChoiceMutator', 'process_evaluator_mutations', 'process_inline_mutation'),
            'process_oneshot_mutations',
        ),
        'Use extract_mutation_from_pt_module(space, evaluator), which gives the mutators of both.',
    ),
    **dict.fromkeys(
        (
            *('AbstractExecutionEngine', 'AbstractGraphListener', 'DefaultListener', 'RetiariiAdvisor', 'WorkerInfo'),
            *('get_advisor', 'get_and_register_default_listener', 'init_execution_engine', 'register_advisor'),
            *('get_experiment_id', 'receive_trial_parameters', 'send_trial'),
            *('get_execution_engine', 'set_execution_engine'),
        ),
        _NO_ENGINE,
    ),
    **{
        f'{engine}EngineConfig': "Set config.execution_engine to the string 'py' or 'oneshot'."
        for engine in ('Base', 'Benchmark', 'Cgo', 'Execution', 'Oneshot', 'Py')
    },
    **{
        f'{method}LightningModule': _NO_SUPERMODULES
        for method in ('Darts', 'Enas', 'GumbelDarts', 'Proxyless', 'RandomSampling')
    },
}


def is_within(module: str, package: str) -> bool:
    """Whether `module` is `package`, or lies under it."""
    return module == package or module.startswith(f'{package}.')


def homes_of(module: str) -> Homes | None:
    """Where the names of the module with this full name live, if it is supported."""
    package, path = _split(module)
    if package == 'nni.retiarii':
        return MODULES.get(path)
    return NAS_MODULES.get(path) if package == 'nni.nas' else _OTHER_HOMES.get(module)


def advice_for(module: str) -> str | None:
    """What replaces the module with this full name, if it is gone or lies under one that is."""
    package, path = _split(module)
    if package not in ('nni.retiarii', 'nni.nas'):
        return NOT_RETIARII
    gone = [each for each in GONE_MODULES if is_within(path, each)]
    return GONE_MODULES[max(gone, key=len)] if gone else None  # the nearest package has the best advice


def _split(module: str) -> tuple[str, str]:
    parts = module.split('.')
    return '.'.join(parts[:2]), '.'.join(parts[2:])
