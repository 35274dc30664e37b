"""A release's public interface as text, and what of such a text no longer holds.

`names.txt` has a line for each name:

    a.f(x, y=1)         a callable; a default that is no literal is `...`
    a.C.field = 3       an attribute and its value
    a.C.member          an attribute
    a.Error < KeyError  a base class
    a.g is b.g          a second name for one object
    a: f g              names that a module has
"""

import argparse
import ast
import importlib
import inspect
import pkgutil
from inspect import Parameter
from unittest import mock

import torch

import retiarii_py

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_PACKAGES = (
    'space mutators nn strategy oneshot evaluator evaluator.lightning experiment profiler profiler.fx checkpoint '
    'report cli compat compat.oneshot compat.nni3'
)


class _Text(str):
    __repr__ = str.__str__


def _literal(value):
    """The source of `value`, or `...` if it has none."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return _Text('...')
    return _Text(repr(value))


def _is_ours(value):
    return str(getattr(value, '__module__', '')).startswith('retiarii_py')


def _signature(function):
    """Without annotations and `self`."""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _literal(each.default)
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != 'self'
    ]
    return inspect.Signature(parameters)


def _members(cls):
    """The public attributes and declared fields that `cls` has from our classes."""
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith('_') or name == '__call__')


def _describe(path, value):
    if not callable(value) or not _is_ours(value):
        yield path if _literal(value) == '...' else f'{path} = {value!r}'
        return
    if not inspect.isclass(value):
        yield f'{path}{_signature(value)}'
        return
    has_constructor = inspect.isfunction(value.__init__) and _is_ours(value.__init__)
    yield f'{path}{_signature(value.__init__)}' if has_constructor else path
    if issubclass(value, BaseException):
        yield f'{path} < {next(base for base in value.__mro__ if not _is_ours(base)).__name__}'
    for name in _members(value):
        yield from _describe(f'{path}.{name}', getattr(value, name, ...))


def describe_names():
    """The lines of `names.txt`. This installs `nni.retiarii` in the process."""
    from retiarii_py.compat.names import MODULES

    first_paths = {}
    for package in ['retiarii_py', *(f'retiarii_py.{name}' for name in _PACKAGES.split())]:
        module = importlib.import_module(package)
        for name in module.__all__:
            path = f'{package}.{name}'
            value = getattr(module, name)
            if package == 'retiarii_py.nn' and hasattr(torch.nn, name):  # these vary with torch
                continue
            if id(value) in first_paths:
                yield f'{path} is {first_paths[id(value)]}'
            else:
                first_paths[id(value)] = path
                yield from _describe(path, value)

    retiarii_py.compat.install()
    for inner in MODULES:
        package = f'nni.retiarii.{inner}'.rstrip('.')
        module = importlib.import_module(package)
        names = [name for name in module.__all__ if not (inner.startswith('nn') and hasattr(torch.nn, name))]
        yield f'{package}: {" ".join(names)}'.strip()
        for name in names:
            value = getattr(module, name)
            if id(value) not in first_paths and _is_ours(value):
                first_paths[id(value)] = name
                yield from _describe(f'{package}.{name}', value)


def _parse_signature(text):
    return _signature(eval(f'lambda {text}: None'))


def signature_breaks(old, new):
    """Why a call that suited the signature `old` may fail, or mean something else, with `new`."""
    old_positional = [each.name for each in old.parameters.values() if each.kind in _POSITIONAL]
    new_positional = [each.name for each in new.parameters.values() if each.kind in _POSITIONAL]
    new_kinds = {each.kind for each in new.parameters.values()}
    if new_positional[: len(old_positional)] != old_positional:
        yield f'the positional parameters are now {new_positional}'
    for name, before in old.parameters.items():
        now = new.parameters.get(name)
        if before.kind in _VARIADIC:
            if before.kind not in new_kinds:
                yield f'{before} is gone'
        elif now is None or (now.kind is Parameter.POSITIONAL_ONLY and before.kind is not now.kind):
            yield f'{name} is gone'
        elif before.default is not before.empty and before.default != now.default:
            yield f'{before} is now {now}'
    for name, now in new.parameters.items():
        if name not in old.parameters and now.default is now.empty and now.kind not in _VARIADIC:
            yield f'{name} is new, and has no default'


def _resolve(path):
    """The object at `path`, or `...` for a field that its class only declares."""
    owner_path, _, name = path.rpartition('.')
    owner = pkgutil.resolve_name(owner_path)
    if inspect.isclass(owner) and name in _members(owner):
        return getattr(owner, name, ...)
    if inspect.ismodule(owner) and name not in owner.__all__:
        raise AttributeError('it is not in __all__')
    return getattr(owner, name)


def _line_breaks(line):
    path, _, rest = line.partition(' ')
    relation, _, other = rest.partition(' ')
    if path.endswith(':'):
        module = importlib.import_module(path[:-1])
        return [f'{name} is gone' for name in rest.split() if not hasattr(module, name)]
    if '(' in path:
        path, _, parameters = line[:-1].partition('(')
        value = _resolve(path)
        function = value.__init__ if inspect.isclass(value) else value
        return list(signature_breaks(_parse_signature(parameters), _signature(function)))
    value = _resolve(path)
    if relation == '=' and repr(value) != other:
        return [f'it is now {value!r}']
    if relation == '<' and other not in [base.__name__ for base in value.__mro__]:
        return ['it has lost that base']
    if relation == 'is' and value is not _resolve(other):
        return ['they differ']
    return []


def breaks(lines):
    """What is no longer true of these lines of `names.txt`."""
    found = []
    for line in lines:
        try:
            found += [f'{line}: {reason}' for reason in _line_breaks(line)]
        except (AttributeError, ImportError) as error:
            found.append(f'{line}: {error}')
    return found


def _describe_parser(command, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _describe_parser(f'{command} {name}', subparser)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [f'argument {positionals.index(action) + 1}']:
                kind = type(action).__name__.strip('_').removesuffix('Action').lower()
                yield f'{command} {flag}: {kind}, nargs={action.nargs}, default={action.default}'
                yield from (f'{command} {flag} {choice}' for choice in action.choices or ())
                if action.required:
                    yield f'{command} {flag} is required'


def describe_commands():
    """The lines of `commands.txt`: each flag and positional argument, and the values that it takes."""
    from retiarii_py.cli import main

    with mock.patch.object(argparse.ArgumentParser, 'parse_args', autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            return list(_describe_parser('retiarii', parse.call_args.args[0]))
