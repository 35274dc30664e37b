import pytest

from retiarii_py.report import document
from tests.report import firefox

pytest.importorskip('websocket')


@pytest.mark.skipif(firefox.PROGRAM is None, reason='firefox is not on PATH')
def test_firefox_unpacks_and_draws_the_page(copied, tmp_path, monkeypatch):
    monkeypatch.setattr(document, '_PACK_ABOVE', 0)
    with firefox.started(tmp_path) as browser:
        browser.open(copied.report().as_uri())

        def texts(selector):
            return browser.evaluate(f"[...document.querySelectorAll('{selector}')].map((each) => each.textContent)")

        assert texts('nav button') == ['Progress', 'Replay', 'Lineage', 'Compare', 'Choices', 'Trials']
        assert 'Pareto front' in texts('#pareto text') and 'backward' in texts('#memory text')
        assert 'stem' in ''.join(texts('#architecture .marked text'))
        assert len(texts('#trial-table .trial')) == len(copied.trials)
        assert browser.errors == []
