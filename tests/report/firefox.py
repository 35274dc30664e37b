"""A headless Firefox that looks nothing up and calls nobody, driven over WebDriver BiDi, which needs no geckodriver."""

import itertools
import json
import os
import re
import shutil
import subprocess
from contextlib import closing, contextmanager

PROGRAM = shutil.which('firefox') or shutil.which('firefox-esr')

TURNED_OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto browser.discovery.enabled
    browser.newtabpage.enabled browser.newtabpage.activity-stream.telemetry browser.region.update.enabled
    browser.safebrowsing.blockedURIs.enabled browser.safebrowsing.downloads.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled browser.search.update
    browser.topsites.contile.enabled datareporting.healthreport.uploadEnabled datareporting.policy.dataSubmissionEnabled
    datareporting.usage.uploadEnabled dom.push.connection.enabled extensions.blocklist.enabled
    extensions.getAddons.cache.enabled extensions.systemAddon.update.enabled extensions.update.enabled
    media.gmp-manager.updateEnabled network.captive-portal-service.enabled network.connectivity-service.enabled
    network.prefetch-next toolkit.telemetry.enabled toolkit.telemetry.unified
"""
PREFERENCES = {
    **dict.fromkeys(TURNED_OFF.split(), False),
    'browser.region.network.url': '',
    'browser.startup.page': 0,
    'network.dns.disabled': True,
    'network.proxy.type': 0,
    'network.trr.mode': 5,  # no DNS over HTTPS
    'services.settings.server': 'data:,#remote-settings-dummy/v1',
}
ENVIRONMENT = {'MOZ_CRASHREPORTER_DISABLE': '1', 'MOZ_REMOTE_SETTINGS_DEVTOOLS': '1'}  # or that server is ignored


class Firefox:
    """Its one tab. `errors` gathers what the console shows as such."""

    def __init__(self, socket):
        self.errors = []
        self._socket = socket
        self._ids = itertools.count()
        self.send('session.new', capabilities={})
        self.send('session.subscribe', events=['log.entryAdded'])
        self.tab = self.send('browsingContext.getTree')['contexts'][0]['context']

    def send(self, method, **params):
        self._socket.send(json.dumps({'id': next(self._ids), 'method': method, 'params': params}))
        while (reply := json.loads(self._socket.recv()))['type'] == 'event':
            if reply['params'].get('level') == 'error':
                self.errors.append(reply['params']['text'])
        assert reply['type'] == 'success', reply
        return reply['result']

    def evaluate(self, expression):
        """The value of a JavaScript expression, which may `await`."""
        script = f'(async () => JSON.stringify(({expression}) ?? null))()'
        reply = self.send('script.evaluate', expression=script, target={'context': self.tab}, awaitPromise=True)
        assert reply['type'] == 'success', reply
        return json.loads(reply['result']['value'])

    def open(self, url):
        self.send('browsingContext.navigate', context=self.tab, url=url, wait='complete')
        self.evaluate('await new Promise((done) => setInterval(() => document.body.dataset.drawnAt && done(), 50))')


@contextmanager
def started(profile):
    import websocket

    lines = [f'user_pref({json.dumps(name)}, {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
    (profile / 'user.js').write_text(''.join(lines))
    command = [
        PROGRAM,
        '--headless',
        '--no-remote',
        '--profile',
        profile,
        '--remote-debugging-port',
        '0',
        'about:blank',
    ]
    environment = {**os.environ, **ENVIRONMENT, 'HOME': str(profile)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            found = (re.search(rb'ws://127\.0\.0\.1:\d+', line) for line in process.stderr)
            address = next(filter(None, found)).group().decode()
            options = {'timeout': 120, 'suppress_origin': True, 'http_no_proxy': ['127.0.0.1']}
            with closing(websocket.create_connection(f'{address}/session', **options)) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
