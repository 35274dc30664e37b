"""The code of the manual and of the docstrings runs as written, and what the manual points to exists.

The Python blocks of a page run in order, as one script. A block that cannot run here follows a line
`<!-- not run: REASON -->`.
"""

import ast
import doctest
import importlib.util
import re

import pytest

from tests.conftest import ROOT
from tests.programs import assert_searches_worked, run_here

MANUAL = sorted((ROOT / 'docs').glob('*.md'))
PAGES = [*sorted(ROOT.glob('*.md')), *MANUAL]
SOURCE_FOLDERS = ('retiarii_py', 'engines', 'mutators')
BLOCK = re.compile(
    r'^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)?```python\n(?P<code>.*?)^```', re.MULTILINE | re.DOTALL
)

# The README is run as a newcomer would run it. The other two change what `nni` is, for the whole process.
IN_A_NEW_PROCESS = {'README.md', 'migration.md', 'nni3.md'}
OPTIONAL_PACKAGES = ('nni', 'torchvision')


def scripts_of_pages():
    """A test parameter for the code of each page, and a skipped one for each block that cannot run here."""
    for page in PAGES:
        blocks = list(BLOCK.finditer(page.read_text()))
        code = '\n'.join(block['code'] for block in blocks if not block['reason'])
        if code:
            yield pytest.param(page, code, id=page.name)
        for block in blocks:
            if block['reason']:
                skip = pytest.mark.skip(reason=f'a block of {page.name}: {block["reason"]}')
                yield pytest.param(page, block['code'], id=f'{page.name}-not-run', marks=skip)


def modules_with_examples():
    for folder in SOURCE_FOLDERS:
        for file in sorted((ROOT / folder).rglob('*.py')):
            if re.search(r'^\s*>>> ', file.read_text(), re.MULTILINE):
                name = '.'.join(file.relative_to(ROOT).with_suffix('').parts).removesuffix('.__init__')
                yield name if folder == 'retiarii_py' else f'retiarii_py.{name}'


def anchors(page):
    """What can follow `#` in a link to the page."""
    headings = re.findall(r'^#+ (.+)', page.read_text(), re.MULTILINE)
    return {re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings}


@pytest.mark.parametrize(('page', 'code'), list(scripts_of_pages()))
def test_the_code_of_a_page_runs(page, code, scripts, tmp_path, monkeypatch, capfd):
    for package in OPTIONAL_PACKAGES:
        if re.search(rf'^import {package}$', code, re.MULTILINE) and not importlib.util.find_spec(package):
            pytest.skip(f'{package} is not installed')
    if page.name in IN_A_NEW_PROCESS:
        scripts.environment['HOME'] = str(tmp_path)  # NNI keeps its runs there
        output = scripts.run(code)
    else:
        run_here(scripts.write(code), tmp_path, monkeypatch)
        output = ''.join(capfd.readouterr())
    assert 'Traceback' not in output
    assert_searches_worked(tmp_path)


@pytest.mark.parametrize('module', list(modules_with_examples()))
def test_examples_in_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    """A path starts at the top of the repository or at `retiarii_py/`."""
    paths = re.findall(r'`(?:python )?((?:\w+/)+(?:\w+\.py)?)[` ]', page.read_text())
    if page.name == 'store.md':  # its folders are those of a run
        paths = [path for path in paths if path.endswith('.py')]
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / 'retiarii_py' / path).exists()] == []


def test_the_quick_tests_exist():
    """Nothing else would notice, since CI runs the whole suite."""
    listed = re.findall(r'^\t(tests/[\w/.]+)(?:::(\w+))?', (ROOT / 'Makefile').read_text(), re.MULTILINE)
    assert listed
    for path, test in listed:
        assert (ROOT / path).exists()
        assert not test or f'def {test}(' in (ROOT / path).read_text()


def test_the_readme_lists_every_page():
    readme = (ROOT / 'README.md').read_text()
    assert [page.name for page in MANUAL if f'docs/{page.name}' not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / 'docs' / 'api.md').read_text()
    for folder in ('retiarii_py', 'mutators'):
        for file in (ROOT / folder).rglob('__init__.py'):
            listed = re.search(r'^__all__ = (\[.*?\])', file.read_text(), re.MULTILINE | re.DOTALL)
            names = ast.literal_eval(listed[1]) if listed else []
            assert [name for name in names if f'`{name}' not in reference] == [], file
