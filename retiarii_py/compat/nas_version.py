"""Whether a program means NNI 2.10 or NNI 3 by `nni.nas`, read from the names that its source uses."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, TypeAlias

NasVersion: TypeAlias = Literal[2, 3]

_ONLY_IN_2 = re.compile(
    r'nni\.(retiarii|nas\.(fixed|mutable|pytorch|benchmarks))\b'
    r'|nni\.nas\..*\b(model_wrapper|basic_unit|fixed_arch|ValueChoice|ModelParameterChoice|Retiarii\w+)\b'
)
_ONLY_IN_3 = re.compile(
    r'nni\.(mutable|choice|uniform|quniform|loguniform|qloguniform|normal|qnormal|nas\.(space|profiler|benchmark))\b'
    r'|nni\.nas\..*\b(ModelSpace|NasExperiment\w*|Mutable[A-Z]\w+|ParametrizedModule|model_context|middleware)\b'
    r'|retiarii_py\.compat\.nni3\b'
)


def version_meant_by(scripts: Iterable[Path]) -> NasVersion:
    """2 if the scripts, or the modules beside them that they import, use a name that only NNI 2 has and none of 3's."""
    names = {name for script in scripts for name in _names_in_program(script)}
    if any(map(_ONLY_IN_3.match, names)):
        return 3
    return 2 if any(map(_ONLY_IN_2.match, names)) else 3


def _names_in_program(script: Path) -> set[str]:
    """The dotted names that `script` uses, and those of the program's own modules that it reaches."""
    names: set[str] = set()
    seen = {script}
    waiting = [script]
    while waiting:
        file = waiting.pop()
        for name in _names_in(file):
            names.add(name)
            found = set(_files_of(name, file, script.parent)) - seen
            seen |= found
            waiting += found
    return names


def _files_of(name: str, importer: Path, top: Path) -> Iterator[Path]:
    """The program's own files that importing `name` runs. It may be relative to the file `importer`."""
    level = len(name) - len(name.lstrip('.'))
    parts = name[level:].split('.')
    if parts[0] in ('nni', 'retiarii_py'):
        return
    for folder in importer.parents[level - 1 : level] if level else (top, Path.cwd()):
        for length in range(1, len(parts) + 1):
            path = folder.joinpath(*parts[:length])
            yield from filter(Path.is_file, (Path(f'{path}.py'), path / '__init__.py'))


def _names_in(file: Path) -> set[str]:
    """What `file` imports, and what it reads from that, by full name."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # Python will say so, if the program gets to that file
        return set()
    names = set()
    origins = {}  # of each name that an import binds
    starred = []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                names.add(alias.name)
                package = alias.name.partition('.')[0]
                origins[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            prefix = '.' * node.level + (f'{node.module}.' if node.module else '')
            for alias in node.names:
                names.add(prefix + alias.name)
                origins[alias.asname or alias.name] = prefix + alias.name
                if alias.name == '*' and prefix.startswith('nni.'):
                    starred.append(prefix)
    own = {node.name for node in nodes if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition('.')
            if origins.get(first, '').partition('.')[0] == 'nni':
                names.add(f'{origins[first]}.{rest}'.partition('(')[0])
        elif isinstance(node, ast.Name) and node.id not in own and node.id not in origins:
            names.update(prefix + node.id for prefix in starred)
        elif isinstance(node, ast.Constant) and re.fullmatch(r'nni(\.\w+)+', str(node.value)):
            names.add(str(node.value))  # for `importlib`
    return names
