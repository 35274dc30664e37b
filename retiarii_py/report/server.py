"""The page on loopback, following a search. It answers two addresses and opens no file that a request names."""

from __future__ import annotations

import hashlib
import logging
import math
import operator
import re
import socket
import socketserver
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..errors import StoreError
from ..store.lock import is_live
from ..store.store import Store
from .content import content_of
from .document import render

_logger = logging.getLogger(__name__)

_Request: TypeAlias = socket.socket | tuple[bytes, socket.socket]

_LOOPBACK_HOST = re.compile(r'(localhost|127\.0\.0\.1|\[::1\])(:\d+)?', re.IGNORECASE)  # any port, for a tunnel
_REST_FACTOR = 20  # the run is read again only after this many times as long as the last reading took
_LAST_FETCH_SECONDS = 5.0  # a page waits 1.5 s between requests, and a busy one longer


class _Snapshot(NamedTuple):
    """The run as the page gets it, with a digest by which the page asks for a newer one."""

    content: str
    version: str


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
        self._snapshot = _Snapshot('', '')
        self._snapshot_stamp: object = None
        self._next_reading_at = -math.inf
        self._last_request_at = -math.inf
        self._search_ended = False
        self._final_results_sent = threading.Event()

    def latest(self) -> _Snapshot:
        """The run as of lately. While a search is going on, reading it takes only a small share of the time."""
        with self._reading:
            now = time.monotonic()
            self._last_request_at = now
            stamp = Store.stamp(self._directory)
            live = not self._search_ended and is_live(self._directory)
            resting = live and now < self._next_reading_at
            if (stamp, live) == self._snapshot_stamp or resting:
                return self._snapshot

            cpu_before = time.thread_time()
            content = content_of(self._directory, live)
            self._snapshot = _Snapshot(content, hashlib.sha256(content.encode()).hexdigest()[:16])
            self._snapshot_stamp = stamp, live
            self._next_reading_at = now + _REST_FACTOR * (time.thread_time() - cpu_before)
            return self._snapshot

    def wait_for_last_fetch(self) -> None:
        """The search has ended: give a page that is following it a moment to fetch the final results."""
        with self._reading:
            self._search_ended = True
        if time.monotonic() - self._last_request_at < _LAST_FETCH_SECONDS:
            self._final_results_sent.wait(_LAST_FETCH_SECONDS)

    def finish_request(self, request: _Request, client_address: object) -> None:
        began_after_the_end = self._search_ended
        super().finish_request(request, client_address)
        if began_after_the_end:
            self._final_results_sent.set()

    def handle_error(self, request: _Request, client_address: object) -> None:
        """A browser that hangs up is no news for the search's console."""
        _logger.debug('A request for the report failed.', exc_info=True)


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

    def _send(self, status: HTTPStatus, content_type: str, body: bytes, version: str | None) -> None:
        self.send_response(status)
        self.send_header('Content-Type', f'{content_type}; charset=utf-8')
        self.send_header('Content-Length', str(len(body)))
        self.send_header('Cache-Control', 'no-store')
        self.send_header('X-Content-Type-Options', 'nosniff')
        if version:
            self.send_header('ETag', f'"{version}"')
        self.end_headers()
        if self.command != 'HEAD':
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not printed among the search's progress."""


@contextmanager
def serving(directory: Path, port: int) -> Iterator[str | None]:
    """Serve the run while the block runs, and give the page's URL. A port that cannot be had costs only a warning."""
    try:
        server = ReportServer(directory, port)
    except (OSError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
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
        finally:
            try:
                server.wait_for_last_fetch()  # also after a Ctrl-C or an error
            finally:
                server.shutdown()
