"""Torch's private names stand in `_util/torch_compat.py` and nowhere else."""

import ast
from pathlib import Path

import pytest
import torch

from retiarii_py._util import torch_compat

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text('utf-8'))
    for folder in ('retiarii_py', 'engines', 'mutators')
    for path in (ROOT / folder).rglob('*.py')
    if path.name != 'torch_compat.py'
}


def is_private(name):
    return name.startswith('_') and not name.endswith('__') and name != '_'


def is_self(node):
    return ast.unparse(node) in ('self', 'cls', 'super()')


def names_defined_here():
    """Our own private attributes and methods. Where torch has one of the same name, the source cannot tell."""
    for tree in SOURCES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
                yield node.attr


def private_members_of_torch():
    weight = torch.ones(1, requires_grad=True)
    examples = [weight, weight.untyped_storage(), (weight * 2).grad_fn, torch.ops.aten.add.Tensor]
    examples += [torch.nn.Conv2d(1, 1, 1), torch.optim.SGD([weight]), torch.fx.Graph(), torch.fx.Tracer()]
    return {name for example in examples for name in dir(example) if is_private(name)} | {'_orig_mod'}


MEMBERS = (private_members_of_torch() - set(names_defined_here())) | {*torch_compat.MODULE_TABLES, '_version'}


def is_private_to_torch(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f'{node.module}.' if isinstance(node, ast.ImportFrom) else ''
        paths = [(prefix + alias.name).split('.') for alias in node.names]
        return any(path[0] == 'torch' and any(map(is_private, path)) for path in paths)
    if isinstance(node, ast.Attribute) and is_private(node.attr):
        root = ast.unparse(node).partition('.')[0]
        return root in ('torch', 'aten', 'Tensor') or (node.attr in MEMBERS and not is_self(node.value))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value in MEMBERS or node.value.startswith(('torch._', 'aten._'))
    return False


def private_uses(tree):
    return [node for node in ast.walk(tree) if is_private_to_torch(node)]


@pytest.mark.parametrize(
    'line',
    [
        'from torch.utils._pytree import tree_map',
        'from torch.nn.modules.conv import _ConvNd',
        'import torch._dynamo',
        'torch._C.DisableTorchFunction()',
        'aten._softmax',
        'layer._parameters',
        'tensor._is_view()',
        "vars(layer)['_modules']",
    ],
)
def test_the_search_finds_each_kind_of_use(line):
    assert private_uses(ast.parse(line))


def test_no_other_module_uses_a_private_name_of_torch():
    found = [
        f'{path}:{node.lineno}: {ast.unparse(node)}' for path, tree in SOURCES.items() for node in private_uses(tree)
    ]
    assert not found, 'Give these a name in _util/torch_compat.py:\n' + '\n'.join(found)


def test_this_torch_has_every_optional_name():
    assert torch_compat.MISSING == []


def test_a_torch_without_a_name_of_the_profiler_fails_only_where_it_is_used(scripts):
    output = scripts.run("""
        import sys, torch
        del torch._C._current_autograd_node
        from retiarii_py._util import torch_compat
        assert 'torch._dynamo' not in sys.modules
        try:
            torch_compat.current_autograd_node()
        except RuntimeError as error:
            print(error)
    """)
    assert 'needs torch._C._current_autograd_node' in output


def test_a_torch_that_lacks_even_the_basics_is_called_incompatible(scripts):
    output = scripts.run("""
        import torch
        del torch._disable_dynamo
        from retiarii_py.profiler import is_compatible_with_meta
        print('compatible:', is_compatible_with_meta())
    """)
    assert 'compatible: False' in output
