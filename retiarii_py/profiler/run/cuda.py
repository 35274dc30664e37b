"""What `torch.cuda` and `torch.accelerator` answer during a followed run."""

from __future__ import annotations

import pkgutil
import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from ..._util.calls import Function
from ..._util.state import Patch
from .distributed import gpu_count
from .recorder import RunRecorder
from .scope import Inert, Scope, constructor_for, is_trusted

_WITHOUT_EFFECT = (
    *('init', 'synchronize', 'set_device', 'set_device_index', 'set_stream', 'ipc_collect', 'set_rng_state'),
    *('manual_seed', 'manual_seed_all', 'seed', 'seed_all', 'set_rng_state_all', 'set_per_process_memory_fraction'),
    'reset_accumulated_memory_stats',
)
_PEAK_RESETS = ('reset_peak_memory_stats', 'reset_max_memory_allocated', 'reset_max_memory_cached')
_TENSOR_TYPES = ('Float', 'Double', 'Half', 'BFloat16', 'Long', 'Int', 'Byte', 'Bool')
_STREAMS = 'all streams are counted as one, although each has a cache of its own, so more may be reserved'


class _Event(Inert):
    def elapsed_time(self, end: object) -> float:
        return 1.0


class PretendedCuda:
    """One GPU of the recorder's kind, whose memory counters are those of the allocator model."""

    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        self._scope = recorder.scope
        self._reset_at = 0

    def patches(self) -> list[Patch]:
        """The replacements, for those of the names that this torch has."""
        gpu = self._recorder.gpu
        properties = SimpleNamespace(
            name=gpu.name,
            major=gpu.capability[0],
            minor=gpu.capability[1],
            total_memory=gpu.memory,
            multi_processor_count=gpu.multiprocessors,
            L2_cache_size=int(gpu.sheet.cache_mib * 2**20),
            warp_size=32,
            is_integrated=0,
        )
        answers = {
            **dict.fromkeys(_WITHOUT_EFFECT),
            **dict.fromkeys(('current_device', 'current_device_index', 'initial_seed', 'utilization'), 0),
            **dict.fromkeys(('stream', 'current_stream', 'default_stream'), Inert()),
            'get_device_name': gpu.name,
            'get_device_capability': gpu.capability,
            'get_device_properties': properties,
            'is_tf32_supported': gpu.capability >= (8, 0),
            'is_current_stream_capturing': False,
            'get_rng_state': torch.zeros(16, dtype=torch.uint8),
            'get_rng_state_all': [torch.zeros(16, dtype=torch.uint8)],
            'memory_summary': '',
        }
        wrappers: dict[str, Function] = {
            'is_available': _for_users(self._scope, True, False),
            'device_count': _for_users(self._scope, gpu_count(), 0),
            'current_accelerator': _for_users(self._scope, torch.device('cuda'), None),
            'is_bf16_supported': lambda _, including_emulation=True: including_emulation or gpu.capability >= (8, 0),
            'empty_cache': self._empty_cache,
            'memory_stats': self._statistics,
            'mem_get_info': lambda *_, **__: (max(0, gpu.memory - self._count('reserved', 'current')), gpu.memory),
            'memory_allocated': lambda *_, **__: self._count('allocated', 'current'),
            'memory_reserved': lambda *_, **__: self._count('reserved', 'current'),
            'max_memory_allocated': lambda *_, **__: self._count('allocated', 'peak'),
            'max_memory_reserved': lambda *_, **__: self._count('reserved', 'peak'),
            **dict.fromkeys(_PEAK_RESETS, self._reset_peaks),
        }
        scope = self._scope
        patches = self._class_patches() + self._tensor_type_patches()
        for owner in (torch.cuda, torch.cuda.memory, torch.accelerator):
            present = vars(owner)
            patches += [scope.answer(owner, name, value) for name, value in answers.items() if name in present]
            patches += [
                scope.wrap(owner, name, each, all_threads=True) for name, each in wrappers.items() if name in present
            ]
        return patches

    def _class_patches(self) -> list[Patch]:
        scope = self._scope
        real_generator = torch.Generator

        def new_generator(cls: type, device: Any = 'cpu') -> torch.Generator:
            return real_generator('cpu' if scope.applies() else device)

        def new_stream(*args: object, **kwargs: object) -> Inert:
            self._recorder.note(_STREAMS)
            return Inert()

        return [
            (torch, 'Generator', constructor_for(real_generator, new_generator)),
            scope.wrap(torch.cuda.Stream, '__new__', new_stream, all_threads=True),
            scope.answer(torch.cuda.Event, '__new__', _Event()),
            scope.answer(torch.cuda.device, '__enter__'),
            scope.answer(torch.cuda.device, '__exit__', False),
            scope.answer(torch.cuda.amp.common, 'amp_definitely_not_available', False),
            *(scope.answer(torch.cuda.nvtx, name) for name in ('range_push', 'range_pop', 'mark')),
        ]

    def _tensor_type_patches(self) -> list[Patch]:
        """For older code, which calls `torch.cuda.FloatTensor` or makes it the default."""

        def stand_in(name: str) -> type:
            real = getattr(torch.cuda, name)

            def new(cls: type, *args: object) -> object:
                return getattr(torch, name)(*args).cuda() if self._scope.records() else real(*args)

            return type(name, (constructor_for(real, new),), {'is_cuda': True, 'dtype': real.dtype})

        def set_default(original: Function, kind: Any) -> None:
            kind = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
            torch.set_default_device('cuda' if kind.is_cuda else 'cpu')
            torch.set_default_dtype(kind.dtype)

        types: list[Patch] = [(torch.cuda, f'{kind}Tensor', stand_in(f'{kind}Tensor')) for kind in _TENSOR_TYPES]
        return [*types, self._scope.wrap(torch, 'set_default_tensor_type', set_default)]

    def _count(self, counter: str, which: str) -> int:
        playback = self._recorder.playback
        now = getattr(playback.allocator, counter)
        return now if which == 'current' else max([now, *getattr(playback, counter)[self._reset_at :]])

    def _statistics(self, *args: object, **kwargs: object) -> dict[str, int]:
        counts = defaultdict[str, int](int)
        for which in ('current', 'peak'):
            counts[f'allocated_bytes.all.{which}'] = self._count('allocated', which)
            counts[f'active_bytes.all.{which}'] = self._count('allocated', which)
            counts[f'reserved_bytes.all.{which}'] = self._count('reserved', which)
        return counts

    def _reset_peaks(self, *args: object, **kwargs: object) -> None:
        log = self._recorder.log
        self._reset_at = max(0, len(log.events) - (len(log.events) not in log.cache_releases))

    def _empty_cache(self, original: Function) -> None:
        log = self._recorder.log
        log.cache_releases.add(len(log.events))
        self._recorder.playback.allocator.empty_cache()


def _for_users(scope: Scope, pretended: object, for_torch: object) -> Function:
    """Torch's own code is told that there is no GPU, since it would go on to call the driver."""

    def answer(*args: object, **kwargs: object) -> object:
        if is_trusted(sys._getframe(2)):
            return for_torch
        scope.gpu_queries += 1
        return pretended

    return answer
