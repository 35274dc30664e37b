import math
import shutil

import pytest

from benchmarks.report_size import open_report, start_chromium
from retiarii_py import RetiariiExperiment
from retiarii_py.experiment.drawing import schedule
from tests.report import runs


@pytest.fixture(scope='module', autouse=True)
def unhurried():
    """What gets drawn must not depend on how loaded the machine is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, '_STEPS_SECONDS', (200, 200))
        patch.setattr(schedule, '_OTHERS_SECONDS', (math.inf, math.inf))
        patch.setattr(schedule, '_TRIALS_SECONDS', 200)
        patch.setattr(schedule, '_PICTURE_SECONDS', (200, 200))
        yield


@pytest.fixture(scope='module')
def evolved(tmp_path_factory, unhurried):
    """A finished evolution with costs and rejections. Tests only read it."""
    return runs.search(tmp_path_factory.mktemp('evolved'), profiler=runs.profiler(), memory_limit='90MiB')


@pytest.fixture
def copied(evolved, tmp_path):
    """A copy of that run, to change."""
    return RetiariiExperiment.load(shutil.copytree(evolved.directory, tmp_path / 'copy'))


class Page:
    """The report in a browser."""

    def __init__(self, browser):
        self.browser = browser

    def open(self, report):
        open_report(self.browser, report if isinstance(report, str) else report.as_uri())

    def find(self, selector):
        return self.browser.find_element('css selector', selector)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def texts(self, selector):
        return self.run('return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)', selector)

    def trace(self, figure, name):
        """The points of a chart's trace."""
        script = 'return document.querySelector(arguments[0]).data.find((trace) => trace.name === arguments[1])'
        trace = self.run(script, f'#{figure} .canvas', name)
        return [point for point in zip(trace['x'], trace['y'], strict=True) if point[0] is not None]

    def type(self, selector, text):
        self.run('arguments[0].focus(); arguments[0].select()', field := self.find(selector))
        field.send_keys(str(text))

    def select(self, selector, text):
        from selenium.webdriver.support.select import Select

        Select(self.find(selector)).select_by_visible_text(text)

    def shown_ids(self):
        return list(map(int, self.texts('#trial-table .trial button')))

    def until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.browser, 120, 0.1).until(lambda _: condition())

    def errors(self):
        return [entry['message'] for entry in self.browser.get_log('browser') if entry['level'] == 'SEVERE']


@pytest.fixture(scope='session')
def browser(tmp_path_factory):
    pytest.importorskip('selenium')
    if (chromium := start_chromium(tmp_path_factory.mktemp('chromium'))) is None:
        pytest.skip('chromium and chromedriver are not on PATH')
    with chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """Any error in the browser's console fails the test. So does a request that the page's policy has blocked."""
    page = Page(browser)
    yield page
    errors = page.errors()
    browser.get('about:blank')
    page.errors()
    assert not errors
