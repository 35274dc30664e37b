"""The shape of the source, as `docs/architecture.md` describes it."""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
from collections import defaultdict

import pytest
import torch

from tests.conftest import ROOT

LAYERS = [
    ['__main__'],
    ['cli'],
    ['compat'],
    ['report'],
    ['experiment'],
    ['engines'],
    ['strategy'],
    ['oneshot'],
    ['evaluator'],
    ['cost'],
    ['checkpoint'],
    ['profiler'],
    ['store'],
    ['mutators'],
    ['nn'],
    ['space'],
    ['trial'],
    ['errors', 'units'],
    ['_util'],
]
"""From the top down. A part imports only from the rows below its own."""

UPWARD_IMPORTS = {
    ('experiment.experiment', 'compat'): 'RetiariiExperiment takes the spaces and evaluators of NNI 3',
    ('experiment.experiment', 'report'): 'an experiment writes and serves its own report',
    ('oneshot.strategies', 'strategy'): 'the one-shot methods are subclasses of Strategy',
    ('trial', 'mutators'): 'only for the type of Trial.history',
    ('trial', 'space'): 'only for the type of Trial.sample',
    ('_util.files', 'errors'): 'it raises StoreError, and errors imports nothing',
    ('_util.devices', 'errors'): 'it raises UnsupportedOperation, and errors imports nothing',
}
"""The exceptions: a module, the part that it imports, and why."""

SHARED_CLASS_NAMES = {'RetiariiExperiment': {'compat.experiment', 'experiment.experiment'}}
"""Names that NNI's API fixes, and the modules that have a class of that name."""

PUBLIC_PACKAGES = (
    '. space mutators nn strategy oneshot evaluator evaluator.lightning profiler profiler.fx checkpoint report cli '
    'compat compat.oneshot compat.nni3'
)


@functools.cache
def sources():
    """The syntax tree of each file, by its dotted path in `retiarii_py`, such as `store.__init__`."""
    trees = {}
    for folder, base in (('retiarii_py', ROOT / 'retiarii_py'), ('engines', ROOT), ('mutators', ROOT)):
        for file in (ROOT / folder).rglob('*.py'):
            trees['.'.join(file.relative_to(base).with_suffix('').parts)] = ast.parse(file.read_text())
    return trees


def is_import_by_string(node):
    calls_import = isinstance(node, ast.Call) and ast.unparse(node.func).endswith('import_module')
    return calls_import and isinstance(node.args[0], ast.Constant)


def imports_of(module):
    """The absolute names that `module` imports anywhere: at its top, in functions, for types, or by a string."""
    package = f'retiarii_py.{module}'.rpartition('.')[0]
    for node in ast.walk(sources()[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name('.' * node.level + (node.module or ''), package)
            yield from (f'{base}.{alias.name}' for alias in node.names)
        elif is_import_by_string(node):
            yield importlib.util.resolve_name(node.args[0].value, package)


def part_of(module):
    return module.partition('.')[0]


def crossings():
    """Each module with each other part that it imports. The top-level `__init__` gathers names from everywhere."""
    return {
        (module, name.split('.')[1])
        for module in sources().keys() - {'__init__'}
        for name in imports_of(module)
        if name.startswith('retiarii_py.') and name.split('.')[1] not in (part_of(module), '__version__')
    }


def depth(part):
    return next(index for index, row in enumerate(LAYERS) if part in row)


def test_every_part_has_its_place():
    assert {part_of(module) for module in sources()} - {'__init__'} == {part for row in LAYERS for part in row}


def test_imports_point_down():
    upward = {(module, part) for module, part in crossings() if depth(part) <= depth(part_of(module))}
    assert sorted(upward) == sorted(UPWARD_IMPORTS)


def test_the_report_reads_only_the_store_and_what_lies_below_it():
    above = [(module, part) for module, part in crossings() if depth(part) < depth('store')]
    assert sorted((module, part) for module, part in above if part_of(module) == 'report') == []


def test_the_store_imports_neither_torch_nor_engines(scripts):
    modules = [module for module in sources() if part_of(module) == 'store']
    assert [name for module in modules for name in imports_of(module) if part_of(name) == 'torch'] == []
    scripts.run(f"""
        import importlib, sys

        for module in {modules!r}:
            importlib.import_module('retiarii_py.' + module.removesuffix('.__init__'))
        assert not {{'torch', 'retiarii_py.engines'}} & sys.modules.keys()
    """)


def test_no_two_classes_share_a_name():
    homes = defaultdict(set)
    for module, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].add(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == SHARED_CLASS_NAMES


def undocumented(value):
    """What the docstring of a class or function lacks. A dataclass may document its fields where it declares them."""
    docstring = value.__doc__ or ''
    if not docstring or docstring.startswith(f'{value.__name__}('):  # the latter is what `dataclass` makes up
        return ['a docstring']
    function = value
    if inspect.isclass(value):
        function = vars(value).get('__init__')
        if not inspect.isfunction(function) or function.__code__.co_filename == '<string>':
            return []
        docstring += function.__doc__ or ''
    names = [name for name in inspect.signature(function).parameters if name != 'self']
    return [name for name in names if not re.search(rf'\b{name}\b', docstring)]


@pytest.mark.parametrize('package', PUBLIC_PACKAGES.split())
def test_public_docstrings_name_their_arguments(package):
    if package == 'compat.nni3':
        pytest.importorskip('nni')
    module = importlib.import_module(f'retiarii_py.{package}'.rstrip('.'))
    lacking = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_from_torch = package == 'nn' and hasattr(torch.nn, name)
        is_ours = callable(value) and value.__module__.startswith('retiarii_py.')
        if is_ours and not is_from_torch and undocumented(value):
            lacking[name] = undocumented(value)
    assert lacking == {}
