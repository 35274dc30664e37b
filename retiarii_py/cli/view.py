"""`retiarii view`: the report on loopback, following a search that is running."""

from __future__ import annotations

import argparse
import errno
import sys
from contextlib import suppress
from typing import Any

from ..store.store import Store
from .arguments import add_directory

_USUAL_PORT = 8080


def register(subparsers: Any) -> None:
    """Add the command."""
    parser = subparsers.add_parser('view', help='serve the report on this machine, and follow a running search')
    add_directory(parser)
    parser.add_argument('-p', '--port', type=int, help=f'default: {_USUAL_PORT}, or a free one if that is taken')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from ..report.server import ReportServer

    with Store(args.directory) as store:
        directory = store.directory
    for port in (_USUAL_PORT, 0) if args.port is None else (args.port,):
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
    print(f'retiarii: {problem}', file=sys.stderr)
    return 1
