"""The user's Ray cluster: connecting to it, and asking it for resources."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...errors import WorkerError

try:
    import ray
except ImportError as error:
    raise ImportError("RetiariiExeConfig('ray') needs Ray: install this package with its 'ray' extra.") from error

GPU_TYPE_LABEL = 'ray.io/accelerator-type'

_NODE_LABEL = 'ray.io/node-id'
_HOW = (
    'Start one with `ray start --head`, and give its address as config.training_service.address or RAY_ADDRESS; or '
    'call ray.init() before the search.'
)
_CONNECT_SECONDS = 10
_logger = logging.getLogger(__name__)
_connecting = threading.Lock()
_users = 0  # the searches that share a connection of our making


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Use the connection that the user has made, or else make one for this block. No cluster is ever started."""
    global _users
    with _connecting:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            if not address or address == 'auto':
                address = os.environ.get('RAY_ADDRESS') or 'auto'
            _connect(address)
        if ours:
            _users += 1
    try:
        yield
    finally:
        with _connecting:
            if ours:
                _users -= 1
            if ours and not _users:
                with _keeping_handlers():
                    ray.shutdown()


def _connect(address: str) -> None:
    if address == 'local':
        raise WorkerError(f"The Ray address 'local' would start a cluster, and a search only connects to one. {_HOW}")
    try:
        if address != 'auto' and '://' not in address:  # Ray itself would keep trying for many minutes
            host, _, port = address.rpartition(':')
            if not host or not port.isdigit():
                raise ValueError('an address has the form host:port')
            socket.create_connection((host.strip('[]'), int(port)), _CONNECT_SECONDS).close()
        with _keeping_handlers():
            ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (OSError, ValueError, OverflowError) as error:
        where = 'on this machine' if address == 'auto' else f'at {address!r} ({error})'
        raise WorkerError(f'No Ray cluster was found {where}. {_HOW}') from error


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Ray takes SIGTERM over, which the search needs in order to stop cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def library_loader() -> Callable[[], None]:
    """A function that travels by value, and on a node makes sure that this version of this package imports."""
    package = sys.modules['retiarii_py']
    home = os.path.dirname(package.__path__[0])
    version = package.__version__

    def load() -> None:
        if home not in sys.path:
            sys.path.append(home)
        try:
            import retiarii_py
        except ImportError:
            found = 'no copy'
        else:
            found = retiarii_py.__version__
        if found != version:
            raise ImportError(
                f'The Ray node {socket.gethostname()} has {found} of retiarii-py: install {version} there.'
            )

    return load


@dataclass(frozen=True)
class Share:
    """The GPUs, or the fraction of one, that an actor reserves."""

    gpus: float = 0
    avoided_nodes: tuple[str, ...] = ()
    """The ids of the nodes that it stays away from."""
    avoided_types: tuple[str, ...] = ()
    """The same for Ray's types of GPU, which also covers nodes that have yet to join."""

    def suits(self, wanted: Share) -> bool:
        """Whether a trial that wants `wanted` may use an actor with this share. Some waste beats a cold start."""
        return wanted.gpus <= self.gpus <= 1.5 * wanted.gpus and self.avoided_nodes == wanted.avoided_nodes

    def options(self) -> dict[str, object]:
        """As keywords of a Ray actor."""
        options: dict[str, object] = {'num_gpus': self.gpus}
        avoided = {_NODE_LABEL: self.avoided_nodes, GPU_TYPE_LABEL: self.avoided_types}
        if selector := {label: f'!in({",".join(values)})' for label, values in avoided.items() if values}:
            options['label_selector'] = selector
        return options


def live_nodes() -> list[dict[str, Any]]:
    """The nodes that the cluster has now."""
    return [node for node in ray.nodes() if node['Alive']]


def check_some_node_has(resources: Mapping[str, float]) -> None:
    """Refuse a trial that no node could hold, unless an autoscaler may bring one."""
    nodes = [node['Resources'] for node in live_nodes()]
    if any(_holds(node, resources) for node in nodes) or _holds(autoscaler_limits(), resources):
        return
    # One node may have the most CPUs and another the most GPUs, so each kind is named that no other surpasses.
    kinds = {tuple(node.get(name, 0) for name in resources) for node in nodes}
    offers = [dict(zip(resources, kind, strict=True)) for kind in sorted(kinds, reverse=True)]
    largest = [offer for offer in offers if not any(other != offer and _holds(other, offer) for other in offers)]
    raise WorkerError(
        f'A trial needs {describe(resources)} on one node, and the largest nodes of this Ray cluster have '
        f'{", or ".join(map(describe, largest))}. '
        'See config.trial_gpu_number and config.training_service.trial_cpu_number.'
    )


def _holds(offered: Mapping[str, float], wanted: Mapping[str, float]) -> bool:
    return all(offered.get(name, 0) >= amount for name, amount in wanted.items())


def autoscaler_limits() -> Mapping[str, float]:
    """The most of each resource that an autoscaler may bring. Empty if there is none."""
    try:
        return ray._private.state.state.get_max_resources_from_cluster_config() or {}
    except Exception:  # Ray has no public way to ask this, so any version may fail in its own way
        _logger.debug("The limits of the cluster's autoscaler are unknown.", exc_info=True)
        return {}


def describe(resources: Mapping[str, float]) -> str:
    """`1 CPU and 0.25 GPU`."""
    return ' and '.join(f'{amount:g} {name}' for name, amount in resources.items())


def has_working_dir() -> bool:
    """Whether the job's `runtime_env` gives actors a working directory, which Ray unpacks on each node."""
    return bool(ray.get_runtime_context().runtime_env.get('working_dir'))
