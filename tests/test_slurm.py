"""The one-node script of `docs/slurm.md` under a real Slurm.

Slurm's daemons listen on every interface. So they run in a network namespace that has only loopback, and in a process
namespace that ends with the test. This file is also the program that runs in there.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ISOLATED = ['unshare', '--net', '--pid', '--fork', '--mount-proc', '--kill-child']
PATIENCE = 200

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""

SEARCH = """
import os, time
import retiarii_py.nn as nn
from retiarii_py import *

@model_wrapper
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, nn.ValueChoice([1, 2, 3]))

def train(model_cls):
    restarts = int(os.environ.get('SLURM_RESTART_COUNT', 0))
    if current_trial().id == 2 and not restarts:
        open('stuck', 'w').close()
        time.sleep(1000)
    return restarts

config = RetiariiExeConfig('local', run_directory='run', max_trial_number=3)
RetiariiExperiment(Net(), FunctionalEvaluator(train), strategy=strategy.GridSearch()).run(config)
"""


def test_a_job_that_runs_out_of_time_is_requeued_and_continues(tmp_path):
    import pytest

    from retiarii_py import RetiariiExperiment
    from tests.conftest import ROOT

    if not all(map(shutil.which, ('slurmctld', 'slurmd', 'sbatch', 'munged', 'unshare', 'ip'))):
        pytest.skip('Slurm is not installed')
    if os.geteuid() or subprocess.run([*ISOLATED, 'true'], capture_output=True).returncode:
        pytest.skip('needs root and namespaces, to keep Slurm off the network')
    script = re.findall(r'```bash\n(.*?)```', (ROOT / 'docs' / 'slurm.md').read_text(), re.DOTALL)[0]
    (tmp_path / 'search.sbatch').write_text(script)
    (tmp_path / 'search.py').write_text(SEARCH)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(('SLURM', 'SBATCH'))}
    environment |= {
        'SLURM_CONF': str(tmp_path / 'slurm.conf'),
        'PYTHONPATH': str(ROOT),
        'PATH': f'{Path(sys.executable).parent}:{os.environ["PATH"]}',
    }
    command = [*ISOLATED, sys.executable, '-I', __file__]
    inside = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert inside.returncode == 0, inside.stdout + inside.stderr

    output = (tmp_path / 'job.log').read_text()
    assert re.search(r'Searching in.*Interrupted by SIGTERM.*Resuming.*Reached max_trial_number', output, re.DOTALL)
    trials = RetiariiExperiment.load(tmp_path / 'run').trials
    assert [(trial.status, trial.metric) for trial in trials] == [('succeeded', 0), ('succeeded', 1), ('succeeded', 1)]


def shell(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, 'it never happened'
        time.sleep(0.5)


def start_slurm(daemons, folder):
    def start(command):
        process = daemons.enter_context(subprocess.Popen(command.split()))
        daemons.callback(process.kill)

    assert [name for _, name in socket.if_nameindex()] == ['lo']
    shell('ip link set lo up')
    shell('ip address add 127.0.0.2/8 dev lo')  # with only 127.0.0.1, glibc tells Slurm that there is no IPv4
    (folder / 'slurm.conf').write_text(CONFIGURATION.format(host=socket.gethostname().split('.')[0], folder=folder))
    (folder / 'munge.key').touch(0o600)
    (folder / 'munge.key').write_bytes(os.urandom(128))
    files = ' '.join(f'--{kind}-file={folder}/munge.{kind}' for kind in ('key', 'pid', 'seed'))
    start(f'munged --foreground --force --socket={folder}/munge.socket {files}')
    wait_until((folder / 'munge.socket').exists)
    start('slurmctld -D')
    start('slurmd -D')
    wait_until(lambda: 'idle' in subprocess.run(['sinfo'], capture_output=True, text=True).stdout)


def run_job_into_its_time_limit():
    job = shell('sbatch --parsable --gres=none --output=job.log search.sbatch').strip()

    def is_now(*states):
        description = shell(f'scontrol show job {job}')
        assert not re.search('JobState=(FAILED|TIMEOUT)', description), Path('job.log').read_text()
        return all(state in description for state in states)

    wait_until(lambda: is_now() and Path('stuck').exists())
    elapsed = shell(f'squeue --noheader --job={job} --format=%M')
    minutes = int(elapsed.split(':')[0]) + 2  # so the signal is due, and comes at Slurm's next look at the clock
    shell(f'scontrol update JobId={job} TimeLimit={minutes}')
    wait_until(lambda: is_now('JobState=PENDING', 'Restarts=1'))
    shell(f'scontrol update JobId={job} TimeLimit=60')
    wait_until(lambda: is_now('JobState=COMPLETED', 'Restarts=1', 'ExitCode=0:0'))


if __name__ == '__main__':
    with ExitStack() as stack:
        start_slurm(stack, Path.cwd())
        run_job_into_its_time_limit()
