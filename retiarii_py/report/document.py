"""The page as one HTML document: its own source, the two libraries, and the run."""

from __future__ import annotations

import base64
import functools
import gzip
import html
import importlib.util
import os
import re
import secrets
from pathlib import Path, PosixPath

from ..store.store import STORE_FILE
from .content import content_of

REPORT_FILE = 'report.html'

_SOURCE = Path(__file__).with_name('page')
_IMPORT = re.compile(r"^import \{[^}]*\} from '\./(\w+\.js)';\n", re.MULTILINE)
_PACK_ABOVE = 4_000_000


class Report(PosixPath):
    """The `Path` of a written report. As the result of a notebook's cell it shows the page."""

    def _repr_html_(self) -> str | None:
        if not vars(self).get('_written'):  # `parent` and the like are of this class too
            return None
        return (
            '<iframe title="Search report" style="width:100%;height:860px;border:0" allow="clipboard-write" '
            f'sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(self.read_text("utf-8"))}"></iframe>'
        )


def write_report(directory: str | os.PathLike[str], path: str | os.PathLike[str] | None = None) -> Report:
    """Write the run in `directory` as one HTML file that needs nothing else: by default `report.html` in the run."""
    directory = Path(directory).expanduser().absolute()
    page = render(content_of(directory))
    target = directory if path is None else Path(path).expanduser().absolute()
    if target.is_dir():
        target /= REPORT_FILE
    if target.name == STORE_FILE:
        raise ValueError(f"{target} would replace a run's store: give the report a name such as {REPORT_FILE}")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f'.report-{secrets.token_hex(4)}')
    try:
        partial.write_bytes(page)
        partial.replace(target)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(target)) from None
    report = Report(target)
    vars(report)['_written'] = True
    return report


def render(content: str, version: str | None = None) -> bytes:
    """The document for `content`. With a `version`, the page asks its server for newer ones."""
    import jinja2

    if packed := len(content) > _PACK_ABOVE:
        content = base64.b64encode(gzip.compress(content.encode(), compresslevel=5, mtime=0)).decode()
    template = jinja2.Template((_SOURCE / 'index.html').read_text('utf-8'), autoescape=True)
    return template.render(content=content, packed=packed, version=version, **_assets()).encode()


@functools.cache
def _assets() -> dict[str, str]:
    return {
        'style': (_SOURCE / 'style.css').read_text('utf-8'),
        'script': _joined('app.js', set()),
        'plotly': _library('plotly', 'package_data/plotly.min.js'),
        'dagre': _library('netron', 'dagre.js'),
    }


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
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, file)).is_file():
            return path.read_text('utf-8').replace('</script', '<\\/script').replace('<!--', '\\x3c!--')
    raise ImportError(f'The report needs {file} from the package {package}: pip install {package}', name=package)
