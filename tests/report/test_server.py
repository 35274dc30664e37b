import http.client
import json
import re
import signal
import socket
import threading
from urllib.parse import urlsplit

import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, strategy
from retiarii_py.cli import main
from retiarii_py.report import serving
from tests.report import runs


def request(url, path='/', method='GET', **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    try:
        connection.request(method, path, headers={name.replace('_', '-'): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read(), response.getheader('ETag')
    finally:
        connection.close()


@pytest.fixture
def busy_port():
    with socket.create_server(('127.0.0.1', 0)) as holder:
        yield holder.getsockname()[1]


def test_it_serves_the_page_and_nothing_else(evolved):
    before = (evolved.directory / 'run.db').read_bytes()
    with serving(evolved.directory, 0) as url:
        assert url.startswith('http://127.0.0.1:')
        assert request(url)[1].startswith(b'<!doctype html>')
        status, body, version = request(url, '/run.json')
        assert status == 200 and len(json.loads(body)['trials']) == len(evolved.trials)
        assert request(url, '/run.json', If_None_Match=version)[:2] == (304, b'')
        for path in ('/run.db', '/config.pickle', '/trials/1/trial.log', '/../', '/%2e%2e/run.db', '/run.json/..'):
            assert request(url, path)[0] == 404
        for method in ('POST', 'PUT', 'DELETE'):
            assert request(url, '/run.json', method)[0] == 405
        for host in ('foreign.test', 'localhost.foreign.test', '127.0.0.1.foreign.test:80', 'a@localhost', ''):
            assert request(url, '/run.json', Host=host)[0] == 403
        assert request(url, '/run.json', Host='localhost:9000')[0] == 200  # through a tunnel
    assert (evolved.directory / 'run.db').read_bytes() == before
    with pytest.raises(ConnectionRefusedError):
        request(url)


def test_a_port_that_cannot_be_had_costs_a_warning(make_config, busy_port):
    for port in (busy_port, 70000, 'http'):
        experiment = RetiariiExperiment(runs.Net(), FunctionalEvaluator(runs.score), strategy=strategy.Random())
        with pytest.warns(UserWarning, match=f'cannot be served on port {port!r}.*retiarii view'):
            experiment.run(make_config(max_trial_number=1), port)
        assert experiment.trials[0].status == 'succeeded'


def test_view_says_where_it_is_and_ends_on_ctrl_c(evolved, scripts):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = scripts.start('-m', 'retiarii_py', 'view', evolved.directory, '--port', 0, preexec_fn=hear_ctrl_c)
    url = re.search(r'http://\S+', process.stdout.readline())[0]
    assert json.loads(request(url, '/run.json')[1])['folder'] == evolved.directory.name
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), process.stdout.read()) == (0, '')


def test_view_names_a_busy_port(evolved, busy_port, capsys):
    assert main(['view', str(evolved.directory), '--port', str(busy_port)]) == 1
    assert f'port {busy_port} cannot be used' in capsys.readouterr().err


def test_the_page_follows_a_search(page, make_config):
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = probe.getsockname()[1]
    started, turns = threading.Event(), threading.Semaphore(0)

    def wait_for_a_turn(model_cls):
        started.set()
        assert turns.acquire(timeout=240)
        return runs.score(model_cls)

    experiment = RetiariiExperiment(runs.Net(), FunctionalEvaluator(wait_for_a_turn), strategy=strategy.Random(seed=0))
    search = threading.Thread(target=experiment.run, args=(make_config(max_trial_number=2), port))
    search.start()
    try:
        assert started.wait(120)
        page.open(f'http://localhost:{port}/')
        assert page.texts('#state') == ['The search is running: 0 of 2 trials done.']
        page.type('#filter', 'succeeded')
        turns.release()
        page.until(lambda: page.texts('#shown') == ['1–1 of 1'])
        assert page.trace('by-trial', 'trial') == [(1, experiment.trials[0].metric)]
        assert page.run('return document.activeElement.id') == 'filter'
    finally:
        turns.release(2)
        search.join()
    page.until(lambda: 'running' not in page.texts('#state')[0])
    page.browser.get('about:blank')
    assert all('ERR_CONNECTION' in error for error in page.errors())
