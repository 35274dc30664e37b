"""The page on loopback, following a search. It answers two addresses and opens no file that a request names."""

from __future__ import annotations

import hashlib
import operator
import re
import socketserver
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from ..errors import StoreError
from ..store.lock import is_live
from ..store.store import Store
from .content import content_of
from .document import render

_LOOPBACK_HOST = re.compile(r'(localhost|127\.0\.0\.1|\[::1\])(:\d+)?', re.IGNORECASE)  # any port, for a tunnel
_REST = 20  # the run is read again only after this many times as long as the last reading took
_FAREWELL_SECONDS = 2.5  # a little more than a page waits between requests


class ReportServer(socketserver.ThreadingTCPServer):
    """Serves the run in `directory` on `port`, or on a free one for 0."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, directory: Path, port: int) -> None:
        if not 0 <= operator.index(port) < 2**16:
            raise OSError(0, 'a port is a number from 0 to 65535')
        super().__init__(('127.0.0.1', port), _Handler)
        self.url = f'http://127.0.0.1:{self.server_address[1]}/'
        self._directory = directory
        self._reading = threading.Lock()
        self._state: object = None
        self._latest = '', ''
        self._rests_until = self._asked_at = -float('inf')
        self._ending = False
        self._told_the_end = threading.Event()

    def latest(self) -> tuple[str, str]:
        """The run's content and its version. Reading takes a small share of the time, since a search may need it."""
        with self._reading:
            began = self._asked_at = time.monotonic()
            state = Store.stamp(self._directory), is_live(self._directory)
            if state != self._state and (began >= self._rests_until or self._ending or not state[1]):
                spent, content = time.thread_time(), content_of(self._directory)
                self._state, self._latest = state, (content, hashlib.sha256(content.encode()).hexdigest()[:16])
                self._rests_until = began + _REST * (time.thread_time() - spent)
            return self._latest

    def farewell(self) -> None:
        """Wait a moment for a page that is following to fetch the final results."""
        with self._reading:
            self._ending = True
        if time.monotonic() - self._asked_at < _FAREWELL_SECONDS:
            self._told_the_end.wait(_FAREWELL_SECONDS)

    def finish_request(self, request: Any, client_address: Any) -> None:
        ending = self._ending
        super().finish_request(request, client_address)
        if ending:
            self._told_the_end.set()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser that hangs up is no news for the search's console."""


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 30

    def do_GET(self) -> None:
        hosts = self.headers.get_all('Host', [])
        if len(hosts) != 1 or not _LOOPBACK_HOST.fullmatch(hosts[0]):  # another site's name can be pointed at loopback
            return self._refuse(HTTPStatus.FORBIDDEN, f'Open this page as {self.server.url}')
        path = self.path.partition('?')[0]
        if path not in ('/', '/run.json'):
            return self._refuse(HTTPStatus.NOT_FOUND, f'The report is at {self.server.url}')
        try:
            content, version = self.server.latest()
            if path == '/':
                return self._send(HTTPStatus.OK, 'text/html', render(content, version), version)
        except (StoreError, ImportError) as error:
            return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if self.headers.get('If-None-Match') == f'"{version}"':
            return self._send(HTTPStatus.NOT_MODIFIED, 'application/json', b'', version)
        return self._send(HTTPStatus.OK, 'application/json', content.encode(), version)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        self._refuse(HTTPStatus.METHOD_NOT_ALLOWED, 'The report is read-only.')

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, 'text/plain', reason.encode(errors='replace'), None)

    def _send(self, status: HTTPStatus, kind: str, body: bytes, version: str | None) -> None:
        self.send_response(status)
        self.send_header('Content-Type', f'{kind}; charset=utf-8')
        self.send_header('Content-Length', str(len(body)))
        self.send_header('Cache-Control', 'no-store')
        self.send_header('X-Content-Type-Options', 'nosniff')
        if version:
            self.send_header('ETag', f'"{version}"')
        self.end_headers()
        if self.command != 'HEAD':
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serving(directory: Path, port: int) -> Iterator[str | None]:
    """Serve the run while the block runs, and give the page's URL. A port that cannot be had costs only a warning."""
    try:
        server = ReportServer(directory, port)
    except (OSError, TypeError) as error:
        reason = getattr(error, 'strerror', error)
        advice = f'The search goes on; to follow it, run: retiarii view {directory}'
        warnings.warn(f'The report cannot be served on port {port!r} ({reason}). {advice}', stacklevel=5)
        server = None
    if server is None:
        yield None
        return
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name='retiarii report', daemon=True).start()
        try:
            yield server.url
            server.farewell()
        finally:
            server.shutdown()
