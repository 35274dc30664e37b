"""What works on Windows, tried in processes that have lost the modules and functions that only POSIX has."""

import subprocess
import textwrap

from retiarii_py.store.lock import DriverLock, is_live
from tests.experiment.parts import search

# Other libraries are imported first. They know that this is not Windows, and would miss what is hidden.
HIDE = """
    import os, signal, sys

    for name in ('fcntl', 'grp', 'pty', 'pwd', 'resource', 'termios', 'tty'):
        sys.modules[name] = None
    for name in '''fork forkpty register_at_fork killpg setsid setpgid getpgid getpgrp getuid geteuid lockf F_LOCK
            F_TLOCK F_TEST F_ULOCK pread pwrite sched_getaffinity statvfs sysconf uname mkfifo nice wait4 waitid WNOHANG
            O_DIRECTORY O_NONBLOCK O_CLOEXEC fdatasync fchmod memfd_create pidfd_open'''.split():
        vars(os).pop(name, None)
    for name in '''SIGKILL SIGHUP SIGALRM SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGUSR1 SIGUSR2 SIGPIPE SIGQUIT alarm
            setitimer ITIMER_REAL pthread_kill pthread_sigmask'''.split():
        vars(signal).pop(name, None)
"""


def without_posix(source, libraries='threading'):
    return f'import {libraries}\n' + textwrap.dedent(HIDE) + textwrap.dedent(source)


def test_one_driver_at_a_time(scripts, tmp_path):
    DriverLock(tmp_path).release()  # the run began on a POSIX system
    program = without_posix("""
        from pathlib import Path
        from retiarii_py.store.lock import Busy, DriverLock, is_live

        print('live' if is_live(Path()) else 'idle', end=' ')
        try:
            DriverLock(Path()).release()
            lock = DriverLock(Path())
            assert is_live(Path())
            print('taken', flush=True)
        except Busy as error:
            print('held by', error)
        if 'wait' in sys.argv:
            input()
    """)
    holder = scripts.start(scripts.write(program, 'holder.py'), 'wait', stdin=subprocess.PIPE)
    assert holder.stdout.readline() == 'idle taken\n'
    assert is_live(tmp_path)
    assert scripts.run(program) == 'live held by another process\n'
    holder.kill()
    holder.wait()
    assert scripts.run(program) == 'idle taken\n'


def test_the_profiler_load_and_the_report(scripts, make_config):

    experiment = search()
    experiment.run(make_config('inline'))
    program = """
        from retiarii_py import RetiariiExperiment
        from retiarii_py.cli import main
        from retiarii_py.profiler import profile

        print('flops', profile(torch.nn.Linear(4, 2), torch.empty(8, 4)).flops)
        print('best', RetiariiExperiment.load(sys.argv[1]).export_top_models())
        main(['report', sys.argv[1], '--output', 'report.html'])
    """
    output = scripts.run(without_posix(program, 'torch._dynamo, psutil, rich.console'), experiment.directory)
    assert 'flops 128' in output
    assert "best [{'size': 6}]" in output
    assert (scripts.directory / 'report.html').stat().st_size > 10_000
