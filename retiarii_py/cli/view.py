"""`retiarii view`: the report on loopback, following a search that is running."""

from __future__ import annotations

import argparse
import errno
from contextlib import suppress

from ..store.store import Store
from .arguments import (
    Subparsers,
    add_directory,
    fail,
)

_USUAL_PORT = 8080
_ANY_FREE_PORT = 0


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('view', help='serve the report on this machine, and follow a running search')
    add_directory(parser)
    parser.add_argument('-p', '--port', type=int, help=f'default: {_USUAL_PORT}, or a free one if that is taken')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from ..report.server import ReportServer

    with Store(args.directory) as store:
        directory = store.directory
    ports = [_USUAL_PORT, _ANY_FREE_PORT] if args.port is None else [args.port]
    for port in ports:
        try:
            server = ReportServer(directory, port)
        except OSError as error:
            hint = ' Leave --port out to get a free one.' if error.errno == errno.EADDRINUSE else ''
            problem = f'port {port} cannot be used: {error.strerror}.{hint}'
            continue
        with server, suppress(KeyboardInterrupt):
            print(f'Serving {directory.name} at {server.url} until Ctrl-C.', flush=True)
            server.serve_forever()
        return 0
    return fail(problem)
