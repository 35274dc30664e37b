"""The manual's code runs as written, and its links lead somewhere."""

import ast
import doctest
import importlib
import re

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]


@pytest.mark.parametrize('page', ['README.md', 'docs/guide.md', 'docs/spaces.md', 'docs/mutators.md'])
def test_the_code_of_a_page_runs(scripts, page):
    blocks = re.findall(r'^```python\n(.*?)^```', (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    assert 'Traceback' not in scripts.run('\n'.join(blocks))


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r'\]\((?!https?:|#)([^)#]+)', page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f'docs/{page.name}' not in PAGES[0].read_text()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / 'docs' / 'api.md').read_text()
    for folder in ('retiarii_py', 'mutators'):
        for file in (ROOT / folder).rglob('__init__.py'):
            listed = re.search(r'^__all__ = (\[.*?\])', file.read_text(), re.MULTILINE | re.DOTALL)
            names = ast.literal_eval(listed[1]) if listed else []
            assert [name for name in names if f'`{name}' not in reference] == [], file


@pytest.mark.parametrize('module', ['space.context', 'space.expressions'])
def test_examples_in_docstrings(module):
    results = doctest.testmod(importlib.import_module(f'retiarii_py.{module}'))
    assert results.attempted and not results.failed
