"""The user's Ray cluster: connecting to it, and what part of its GPUs a trial reserves."""

from __future__ import annotations

import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ...errors import WorkerError
from ..gpu.placement import CONTEXT_BYTES, Demand

try:
    import ray
except ImportError as error:
    raise ImportError("RetiariiExeConfig('ray') needs Ray: install this package with its 'ray' extra.") from error

_GPU_KIND_LABEL = 'ray.io/accelerator-type'
_HOW = (
    'Start one with `ray start --head`, and give its address as config.training_service.address or RAY_ADDRESS; or '
    'call ray.init() before the search.'
)
_CONNECT_SECONDS = 10
_SURVEY_SECONDS = 60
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
    too_small: tuple[str, ...] = ()
    """The kinds of GPU that it stays away from."""

    def suits(self, wanted: Share) -> bool:
        """Whether a trial that wants `wanted` may use an actor with this share. Some waste beats a cold start."""
        return wanted.gpus <= self.gpus <= 1.5 * wanted.gpus and self.too_small == wanted.too_small

    def options(self) -> dict[str, object]:
        """As keywords of a Ray actor."""
        options: dict[str, object] = {'num_gpus': self.gpus}
        if self.too_small:
            options['label_selector'] = {_GPU_KIND_LABEL: f'!in({",".join(self.too_small)})'}
        return options


def share_for(demand: Demand, sizes: Mapping[str, int], most_per_gpu: int | None, blind_per_gpu: int) -> Share:
    """A trial's share, given the bytes of each kind of GPU. A fraction is of the smallest kind that holds the trial."""
    largest = max(sizes.values(), default=0)
    if demand.alone:
        need = largest
    elif demand.reserved is None:
        need = 0
    else:
        need = min(demand.reserved + CONTEXT_BYTES, largest)
    too_small = tuple(sorted(kind for kind, size in sizes.items() if kind and size < need))
    if demand.whole:
        return Share(demand.gpus, too_small)
    if not need:
        return Share(_one_of(blind_per_gpu), too_small)
    fraction = math.ceil(100 * need / min(size for size in sizes.values() if size >= need)) / 100
    return Share(max(fraction, _one_of(most_per_gpu or 100)), too_small)


def _one_of(count: int) -> float:
    return max(1, 10_000 // count) / 10_000  # Ray counts in ten-thousandths


def live_nodes() -> list[dict[str, Any]]:
    """The nodes that the cluster has now."""
    return [node for node in ray.nodes() if node['Alive']]


def check_some_node_has(resources: Mapping[str, float]) -> None:
    """Refuse a trial that no node could hold, unless an autoscaler may bring one."""
    nodes = [node['Resources'] for node in live_nodes()]
    if any(_holds(node, resources) for node in nodes) or _holds(_autoscaler_limits(), resources):
        return
    most = {name: max(node.get(name, 0) for node in nodes) for name in resources}
    raise WorkerError(
        f'A trial needs {describe(resources)} on one node, and the nodes of this Ray cluster have at most '
        f'{describe(most)}. See config.trial_gpu_number and config.training_service.trial_cpu_number.'
    )


def _holds(offered: Mapping[str, float], wanted: Mapping[str, float]) -> bool:
    return all(offered.get(name, 0) >= amount for name, amount in wanted.items())


def _autoscaler_limits() -> Mapping[str, float]:
    """The most of each resource that an autoscaler may bring. Empty if there is none."""
    try:
        return ray._private.state.state.get_max_resources_from_cluster_config() or {}
    except Exception:  # Ray has no public way to ask this, so any version may fail in its own way
        _logger.debug("The limits of the cluster's autoscaler are unknown.", exc_info=True)
        return {}


def describe(resources: Mapping[str, float]) -> str:
    """`1 CPU and 0.25 GPU`."""
    return ' and '.join(f'{amount:g} {name}' for name, amount in resources.items())


def gpu_sizes() -> dict[str, int]:
    """The bytes of each kind of GPU in the cluster, the least if cards of one kind differ. Empty if any is unknown."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    load = library_loader()

    def smallest_card() -> int:
        load()
        from retiarii_py.engines.gpu.cards import VISIBLE, visible_cards

        if not os.environ.get(VISIBLE):  # some versions of Ray hide all GPUs from a task that reserves none
            os.environ.pop(VISIBLE, None)
        return min((card.memory for card in visible_cards()), default=0)

    survey = ray.remote(num_cpus=0, max_calls=1)(smallest_card)
    kinds = {}
    for node in live_nodes():
        if node['Resources'].get('GPU'):
            there = NodeAffinitySchedulingStrategy(node['NodeID'], soft=False)
            reference = survey.options(scheduling_strategy=there).remote()
            kinds[reference] = node.get('Labels', {}).get(_GPU_KIND_LABEL, '')
    if not kinds:
        return {}
    answered, _ = ray.wait(list(kinds), num_returns=len(kinds), timeout=_SURVEY_SECONDS)
    sizes: dict[str, int] = {}
    for reference in answered:
        with suppress(ray.exceptions.RayError):  # the node is gone, or an actor there will tell what is wrong
            size = ray.get(reference)
            sizes[kinds[reference]] = min(size, sizes.get(kinds[reference], size))
    return sizes if all(sizes.values()) else {}
