"""A real Ray cluster on this machine that contacts nothing outside loopback. Benchmarks use it too.

Left to itself, Ray does all of these even with usage statistics and the dashboard off:
- It asks cloud metadata addresses where it runs, unless `ray_bootstrap_config.yaml` exists in `HOME`.
- It posts a report that says that statistics are off. An address without a scheme makes that fail before any socket.
- It swaps a loopback address for one that it finds by routing towards a public DNS server, and then listens on every
  interface, unless it is told that clusters of several machines are unsupported.

Ray reads these settings when it is imported, so the nodes belong to a process of their own, which runs this file.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


class LocalCluster:
    """Starts a head node without CPUs. A driver needs `environment` in place before it imports Ray."""

    def __init__(self, **node_environment):
        self.home = Path(tempfile.mkdtemp(prefix='ray'))  # short, for the sake of Unix sockets
        (self.home / 'ray_bootstrap_config.yaml').write_text('{}\n')
        (self.home / 'tmp').mkdir()
        self.environment = {
            'HOME': str(self.home),
            'RAY_TMPDIR': str(self.home),
            'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER': '0',
            'RAY_USAGE_STATS_ENABLED': '0',
            'RAY_USAGE_STATS_REPORT_URL': 'nowhere',
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith('RAY_')}
        self._process = subprocess.Popen(
            [sys.executable, '-P', __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.home,
            env={**inherited, **self.environment, 'TMPDIR': str(self.home / 'tmp'), **node_environment},
        )
        self.environment |= self._reply()
        self.address = self.environment['RAY_ADDRESS']

    def add_node(self, **arguments):
        """Start a node with these arguments of `ray start`, and return its id."""
        print(json.dumps(['add', arguments]), file=self._process.stdin, flush=True)
        return self._reply()

    def kill_nodes(self, *node_ids):
        """End nodes as a power cut would, and wait until the cluster has noticed."""
        print(json.dumps(['kill', node_ids]), file=self._process.stdin, flush=True)
        self._reply()

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def _reply(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError('The Ray cluster has ended.')
        return json.loads(line)

    def close(self):
        processes = self.processes()
        self._process.communicate()
        _kill(processes)
        shutil.rmtree(self.home, ignore_errors=True)


def _kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _serve():
    replies = os.fdopen(os.dup(1), 'w', buffering=1)
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    common = {'node_ip_address': '127.0.0.1', 'include_dashboard': False, 'include_log_monitor': False}
    # A lost node is noticed in seconds, where the default takes half a minute.
    checks = {'health_check_initial_delay_ms': 0, 'health_check_period_ms': 500, 'health_check_failure_threshold': 4}
    settings = {**checks, 'worker_niceness': 0, 'worker_register_timeout_seconds': 200}  # for a busy machine
    cluster = Cluster()
    cluster.add_node(num_cpus=0, no_monitor=True, _system_config=settings, **common)
    authentication = {name: value for name, value in os.environ.items() if name == 'RAY_AUTH_MODE'}
    print(json.dumps({'RAY_ADDRESS': cluster.address, **authentication}), file=replies)
    nodes = {}
    for line in sys.stdin:
        command, argument = json.loads(line)
        if command == 'add':
            node = cluster.add_node(**argument, **common)
            nodes[argument := node.node_id] = node
        else:
            for node in [nodes.pop(node_id) for node_id in argument if node_id in nodes]:
                raylet = psutil.Process(node.all_processes['raylet'][0].process.pid)
                _kill([raylet, *raylet.children(recursive=True)])
                cluster.remove_node(node, allow_graceful=False)
            # Until its health checks have failed, a dead node is listed with all its resources.
            cluster.wait_for_nodes(timeout=200)
        print(json.dumps(argument), file=replies)
    cluster.shutdown()


if __name__ == '__main__':
    _serve()
