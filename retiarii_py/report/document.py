"""The page as one HTML document: its own source, the two libraries, and the run."""

from __future__ import annotations

import base64
import functools
import gzip
import html
import importlib.util
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path, PosixPath

from .._util.files import replacing
from ..store.lock import is_live
from ..store.schema import STORE_FILE
from .content import content_of
from .drawings import COMPRESSION

REPORT_FILE = 'report.html'

_SOURCE = Path(__file__).with_name('page')
_IMPORT = re.compile(r"^import \{[^}]*\} from '\./(\w+\.js)';\n", re.MULTILINE)
_PACK_ABOVE = 4_000_000


class Report(PosixPath):
    """The `Path` of a written report. As the result of a notebook's cell it shows the page."""

    _is_page = False  # `parent` and the like are of this class too

    def _repr_html_(self) -> str | None:
        if not self._is_page:
            return None
        return (
            '<iframe title="Search report" style="width:100%;height:860px;border:0" allow="clipboard-write" '
            f'sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(self.read_text("utf-8"))}"></iframe>'
        )


def write_report(
    directory: str | os.PathLike[str], path: str | os.PathLike[str] | None = None, trials: Iterable[int] = ()
) -> Report:
    """Write a run as one HTML file that needs nothing else. It runs none of the user's code.

    Args:
        directory: The run's folder. The search may still be going on.
        path: The file to write, or a folder for it. By default `report.html` in `directory`.
        trials: The ids of trials whose stored pictures are kept, where a large run leaves some out.

    Returns:
        The file's path, which a notebook shows as the page.

    Raises:
        StoreError: If `directory` holds no run that can be read.
    """
    directory = Path(directory).expanduser().absolute()
    live = is_live(directory)
    page = render(content_of(directory, live, list(trials)), written=time.time() if live else None)
    target = directory if path is None else Path(path).expanduser().absolute()
    if target.is_dir():
        target /= REPORT_FILE
    if target.name == STORE_FILE:
        raise ValueError(f"{target} would replace a run's store: give the report a name such as {REPORT_FILE}")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(target) as partial:
            partial.write_bytes(page)
    except OSError as error:  # name the user's file, not the partial one
        raise OSError(error.errno, error.strerror, str(target)) from None
    report = Report(target)
    report._is_page = True
    return report


def render(content: str, version: str | None = None, written: float | None = None) -> bytes:
    """The document for `content`.

    With a `version`, the page asks its server for newer ones. A file of a search that goes on says when it was
    `written`, in seconds since the epoch.
    """
    import jinja2

    packed = len(content) > _PACK_ABOVE
    if packed:
        content = base64.b64encode(gzip.compress(content.encode(), compresslevel=COMPRESSION, mtime=0)).decode()
    template = jinja2.Template((_SOURCE / 'index.html').read_text('utf-8'), autoescape=True)
    return template.render(content=content, packed=packed, version=version, written=written, **_assets()).encode()


@functools.cache
def _assets() -> dict[str, str]:
    return {
        'style': (_SOURCE / 'style.css').read_text('utf-8'),
        'script': _joined('app.js', set()),
        'plotly': _library('plotly', 'package_data/plotly.min.js'),
        'dagre': _dagre(),
    }


def _dagre() -> str:
    """Netron adds a last pass against crossings, which throws on about one in ten graphs that have nested nodes."""
    last_pass = '// Reduce crossings'
    return _library('netron', 'dagre.js').replace(last_pass, 'if (g.hasBorder) return assignOrder(g, best);')


def _joined(name: str, done: set[str]) -> str:
    """A module of the page after all that it imports. They end up in one scope, so top-level names must differ."""
    if name in done:
        return ''
    done.add(name)
    source = (_SOURCE / name).read_text('utf-8')
    return ''.join(_joined(each, done) for each in _IMPORT.findall(source)) + _IMPORT.sub('', source)


def _library(package: str, file: str) -> str:
    """A script that an installed package ships. The package itself is not imported."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        path = Path(folder, file)
        if path.is_file():
            return path.read_text('utf-8').replace('</script', '<\\/script').replace('<!--', '\\x3c!--')
    raise ImportError(f'The report needs {file} from the package {package}: pip install {package}', name=package)
