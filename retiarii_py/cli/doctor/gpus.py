"""The doctor's check of the GPUs, as NVML and torch see them. This process does not start CUDA for it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...engines.gpu import probe
from ...engines.gpu.cards import VISIBLE, Card, Usage, pinned_to, visible_cards
from ...units import format_bytes
from .findings import Finding

_ROOM_FOR_CHECKS = 3 * 1024**3
_VARIABLES = (VISIBLE, 'PYTORCH_CUDA_ALLOC_CONF', 'PYTORCH_ALLOC_CONF', 'CUBLAS_WORKSPACE_CONFIG')


def check_gpus(free_cards: list[Card]) -> Iterator[Finding]:
    """Describe each GPU. Those on which the other checks can run are added to `free_cards`, the emptiest first."""
    for name in _VARIABLES:
        if name in os.environ:
            yield Finding('ok', f'{name}={os.environ[name]!r}')
    cards = visible_cards()
    yield _driver(cards)
    if not cards:
        yield Finding('ok', 'There is no GPU. Trials run on the CPU, and costs are predicted all the same.')
        return

    usages = {card.index: card.usage() for card in cards}
    for card in cards:
        yield _description(card, usages[card.index])
    reasons = probe.unusable_cards(cards)
    usable = [card for card in cards if card.index not in reasons]
    if reasons:  # a search leaves such a card out, so it is a problem only if no other is left
        yield Finding('warning' if usable else 'problem', probe.describe_unusable(reasons))
    if usable:
        yield _as_torch_sees([card for card in cards if not card.fault])

    for card in sorted(usable, key=lambda card: usages[card.index].used - card.memory):
        usage = usages[card.index]
        if card.memory - usage.used < _ROOM_FOR_CHECKS or (card.exclusive and usage.processes):
            yield Finding('warning', f'GPU {card.index} has no room for the checks below.')
        else:
            free_cards.append(card)


def _driver(cards: list[Card]) -> Finding:
    try:
        import pynvml
    except ImportError:
        return Finding('warning', 'nvidia-ml-py is not installed, so other programs on a GPU go unseen.')
    try:
        pynvml.nvmlInit()
        version = os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        if cards:
            return Finding('warning', f'NVML has no answer ({error}), so other programs on a GPU go unseen.')
        # Such as a driver that was upgraded without a reboot.
        has_nvidia_device = os.path.exists('/dev/nvidia0')
        return Finding('problem' if has_nvidia_device else 'ok', f'NVML finds no working NVIDIA driver ({error}).')
    return Finding('ok', f'NVIDIA driver {version}', {'driver': version})


def _description(card: Card, usage: Usage) -> Finding:
    if not card.memory:
        return Finding('warning', f'GPU {card.index}: no answer')
    parts = [
        card.name,
        'compute capability {}.{}'.format(*card.capability) if card.capability else '',
        f'{format_bytes(card.memory - usage.used)} of {format_bytes(card.memory)} free',
        f'other processes: {usage.processes}' if usage.processes else '',
        'exclusive mode' if card.exclusive else '',
        f'predicted as {card.kind}' if card.kind != card.name else '',
    ]
    facts = {'name': card.name, 'capability': card.capability, 'memory': card.memory, 'used': usage.used}
    return Finding('ok', f'GPU {card.index}: {", ".join(filter(None, parts))}', {**facts})


def _as_torch_sees(cards: list[Card]) -> Finding:
    support = probe.start_cuda(tuple(pinned_to(cards).items()))
    facts: dict[str, object] = {'devices': support.devices, 'architectures': support.architectures}
    text = f'torch sees {len(support.devices)} of these {len(cards)}: {", ".join(support.devices)}'
    return Finding('ok' if len(support.devices) == len(cards) else 'warning', text, facts)
