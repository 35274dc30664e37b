"""The GPUs of a cluster's nodes, and which part of which of them a trial reserves.

Ray's own label does not tell a 40 GB A100 from an 80 GB one, so each node is asked, and is told apart by its id.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...cost.hardware import GpuKind, Hardware
from ..base import Emit, Notice
from ..gpu import probe
from ..gpu.cards import VISIBLE, visible_cards
from ..gpu.placement import CONTEXT_BYTES, Demand, has_more_room
from .cluster import GPU_TYPE_LABEL, Share, library_loader, live_nodes, ray

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeGpus:
    """A node's GPUs. Ray may give a trial any of them, so if they differ, the smallest stands for all."""

    kind: str = ''
    memory: int = 0
    """0 if it is unknown."""
    label: str = ''
    """Ray's name for their type."""
    is_mixed: bool = False
    fault: str | None = None
    """Why torch can use none of them."""


def read_node(label: str) -> NodeGpus:
    """On a node: its GPUs."""
    if not os.environ.get(VISIBLE):  # some versions of Ray hide all GPUs from a task that reserves none
        os.environ.pop(VISIBLE, None)
    cards = visible_cards()
    reasons = probe.unusable_cards(cards)
    usable = [card for card in cards if card.index not in reasons]
    if not usable:
        return NodeGpus(label=label, fault=probe.describe_unusable(reasons) or None)
    smallest = min(usable, key=lambda card: card.memory)
    return NodeGpus(smallest.kind, smallest.memory, label, len({card.kind for card in usable}) > 1)


class Survey:
    """Asks each node that has at least `gpus_per_trial` GPUs about them, once."""

    def __init__(self, gpus_per_trial: int, emit: Emit) -> None:
        self.nodes: dict[str, NodeGpus] = {}
        """The live ones that have answered, by id."""
        self._gpus_per_trial = gpus_per_trial
        self._emit = emit
        self._asked: set[str] = set()
        self._awaited: dict[ray.ObjectRef, dict[str, Any]] = {}
        load = library_loader()

        def read(label: str) -> NodeGpus:  # it travels by value, as `load` does
            load()
            from retiarii_py.engines.ray import nodes

            return nodes.read_node(label)

        self._read = ray.remote(num_cpus=0, max_calls=1)(read)

    def update(self, timeout: float) -> None:
        """Ask the nodes that have joined, and take the answers that come within `timeout` seconds."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        live = {node['NodeID']: node for node in live_nodes()}
        for node_id, node in live.items():
            if node['Resources'].get('GPU', 0) >= self._gpus_per_trial and node_id not in self._asked:
                self._asked.add(node_id)
                there = self._read.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))
                self._awaited[there.remote(node.get('Labels', {}).get(GPU_TYPE_LABEL, ''))] = node
        if self._awaited:
            answered, _ = ray.wait(list(self._awaited), num_returns=len(self._awaited), timeout=timeout)
            for reference in answered:
                self._take(reference, self._awaited.pop(reference))
        self.nodes = {node_id: gpus for node_id, gpus in self.nodes.items() if node_id in live}

    def _take(self, reference: ray.ObjectRef, node: dict[str, Any]) -> None:
        try:
            gpus: NodeGpus = ray.get(reference)
        except ray.exceptions.RayError:  # the node is gone, or an actor there will tell what is wrong
            _logger.debug('A node did not describe its GPUs.', exc_info=True)
            return
        self.nodes[node['NodeID']] = gpus
        name = node['NodeManagerHostname']
        if gpus.fault:
            self._emit(Notice(f'Trials stay off the GPUs of the Ray node {name}. {gpus.fault}'))
        elif gpus.is_mixed:
            self._emit(Notice(f'The Ray node {name} has several kinds of GPU. All count as its smallest, {gpus.kind}.'))

    def hardware(self) -> Hardware | None:
        """The kinds of GPU that trials may get. `None` if those of some node are unknown."""
        usable = _sized(self.nodes).values()
        rooms = sorted({(gpus.memory - CONTEXT_BYTES, gpus.kind) for gpus in usable}, reverse=True)
        kinds = tuple(GpuKind(kind, room, self._gpus_per_trial) for room, kind in rooms)
        return Hardware(kinds, self._gpus_per_trial) if kinds else None


def _sized(nodes: Mapping[str, NodeGpus]) -> dict[str, NodeGpus]:
    """The nodes whose GPUs torch can use. Empty if the size of any is unknown."""
    usable = {node_id: gpus for node_id, gpus in nodes.items() if not gpus.fault}
    return usable if all(gpus.memory for gpus in usable.values()) else {}


def share_for(demand: Demand, nodes: Mapping[str, NodeGpus], most_per_gpu: int | None, blind_per_gpu: int) -> Share:
    """A trial's share. Ray takes one fraction for all nodes, so it is the largest that any suitable node asks for."""
    sized = _sized(nodes)
    suitable = _suitable(demand, sized)
    unsuitable = {node_id for node_id, gpus in nodes.items() if gpus.fault} | (sized.keys() - suitable.keys())
    if demand.whole:
        fraction: float = demand.gpus
    elif demand.reserved is None or not suitable:
        fraction = _one_of(blind_per_gpu)
    else:
        part = max(min(1, demand.need_on(gpus.kind) / gpus.memory) for gpus in suitable.values())
        fraction = max(math.ceil(100 * part) / 100, _one_of(most_per_gpu or 100))
    return Share(fraction, tuple(sorted(unsuitable)), _labels_of_only(sized.keys() - suitable.keys(), nodes))


def _suitable(demand: Demand, nodes: dict[str, NodeGpus]) -> dict[str, NodeGpus]:
    """The nodes that hold a trial. If none does, as after the loss of a node, those that come nearest."""
    nodes = {node_id: gpus for node_id, gpus in nodes.items() if demand.runs_on(gpus.kind)} or nodes
    largest = max((gpus.memory for gpus in nodes.values()), default=0)

    def holds(gpus: NodeGpus) -> bool:
        if not has_more_room(largest, than=gpus.memory):
            return True
        return not demand.alone and (demand.reserved is None or demand.need_on(gpus.kind) <= gpus.memory)

    return {node_id: gpus for node_id, gpus in nodes.items() if holds(gpus)}


def _labels_of_only(node_ids: Collection[str], nodes: Mapping[str, NodeGpus]) -> tuple[str, ...]:
    """The types of GPU that no node but these has. An autoscaler should bring no more of them for this trial."""
    elsewhere = {gpus.label for node_id, gpus in nodes.items() if node_id not in node_ids}
    return tuple(sorted({nodes[node_id].label for node_id in node_ids} - elsewhere - {''}))


def _one_of(count: int) -> float:
    return max(1, 10_000 // count) / 10_000  # Ray counts in ten-thousandths
