"""NNI 2.10.1 in an environment of its own, and a network in which its server can be started."""

from __future__ import annotations

import argparse
import importlib.util
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_DEFAULT = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache') / 'retiarii-py' / 'nni-2.10.1'
# NNI 2.10.1 names no upper versions, and fails with later ones.
_REQUIREMENTS = ('nni==2.10.1', 'numpy<2', 'setuptools<80', 'websockets<14')
_CONFINED = 'RETIARII_BENCHMARK_CONFINED'


def add_nni2_argument(parser: argparse.ArgumentParser) -> None:
    """The interpreter that has NNI 2.10.1, as `args.nni2`."""
    parser.add_argument('--nni2', metavar='PYTHON', help=f'has NNI 2.10.1 and torch (default: made in {_DEFAULT})')


def nni2_python(given: str | None) -> str:
    """`given`, or else an environment that is made on first use. It borrows this interpreter's torch."""
    if given:
        return os.path.abspath(given)
    python = _DEFAULT / 'bin' / 'python'
    link = Path(sysconfig.get_path('purelib', 'venv', {'base': str(_DEFAULT)})) / 'borrowed_torch.pth'
    if not link.exists():
        print(f'Installing NNI 2.10.1 in {_DEFAULT}', flush=True)
        venv.create(_DEFAULT, clear=True, with_pip=True)
        subprocess.run([python, '-m', 'pip', 'install', '--quiet', *_REQUIREMENTS], check=True)
    torch = importlib.util.find_spec('torch')
    assert torch is not None and torch.origin is not None
    link.write_text(f'{Path(torch.origin).parent.parent}\n')
    return str(python)


def confine(arguments: list[str]) -> None:
    """Return only where loopback is the sole network interface, since NNI's server listens on all of them.

    Elsewhere, this program starts again with `arguments` in a new network namespace, or else exits.
    """
    if [name for _, name in socket.if_nameindex()] == ['lo']:
        return
    refusal = "NNI's server listens on every interface, so this runs only in a network namespace with loopback alone."
    if os.environ.get(_CONFINED):
        sys.exit(f'{refusal} The new namespace has other interfaces.')
    unshare = ['unshare', '--net', *(['--map-root-user'] if os.geteuid() else [])]
    command = [*unshare, 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh']
    try:
        subprocess.run([*command, 'true'], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f'{refusal} None can be made here: {error}')
    os.execvpe(command[0], [*command, sys.executable, sys.argv[0], *arguments], {**os.environ, _CONFINED: '1'})
