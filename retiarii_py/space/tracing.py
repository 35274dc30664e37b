"""Classes and functions that take choices as arguments and remember them, so that a trial can call them again."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import random
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from . import construction
from .context import ContextStack, peek
from .expressions import ValueChoiceX, by_label, every_combination, first_value, has_choices, resolve
from .scan import decisions_in
from .structure import Args, Kwargs, is_module, substitute

_T = TypeVar('_T')
_TRACING = 'object being traced'
_COMBINATIONS_TRIED = 256
CLASHES = (ValueError, AssertionError, ArithmeticError, RuntimeError)
"""What a constructor raises for values that do not go together, such as heads that do not divide a width."""


def by_name(function: Callable[..., object], args: Args, kwargs: Kwargs, skip: int = 0) -> tuple[Args, Kwargs]:
    """The same call, by keyword where `function` allows it. Its first `skip` parameters are already bound."""
    if not args:
        return args, kwargs
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip : skip + len(args)]
    except (TypeError, ValueError):
        return args, kwargs
    if len(parameters) < len(args) or any(each.kind != each.POSITIONAL_OR_KEYWORD for each in parameters):
        return args, kwargs
    return (), {**{each.name: value for each, value in zip(parameters, args, strict=True)}, **kwargs}


def remember_call(
    result: object, symbol: Callable[..., object], init: Callable[..., object] | None, args: Args, kwargs: Kwargs
) -> None:
    """Set `trace_symbol`, `trace_args` and `trace_kwargs` on `result`."""
    args, kwargs = by_name(init, args, kwargs, skip=1) if init else by_name(symbol, args, kwargs)
    vars(result).update(trace_symbol=symbol, trace_args=args, trace_kwargs=kwargs)


def call_with_values(function: Callable[..., _T], args: Args, kwargs: Kwargs) -> _T:
    """Call `function` with the chosen values or, unfixed, with the first combination of candidates that it accepts."""
    if construction.is_fixed():
        args, kwargs = resolve((args, kwargs), construction.fixed_index)
    if not has_choices((args, kwargs)):
        return function(*args, **kwargs)
    errors = []
    for value_of in _combinations((args, kwargs)):
        try:
            plain_args, plain_kwargs = _resolve_outside_modules((args, kwargs), value_of)
            return function(*plain_args, **plain_kwargs)
        except CLASHES as error:
            errors.append(error)
    raise errors[0]


def _combinations(arguments: object) -> Iterator[Callable[[ValueChoiceX], object]]:
    """Ways to resolve the expressions in `arguments`: the first combinations, then, of many, some at random."""
    yield first_value
    decisions = decisions_in(arguments)
    for choose in itertools.islice(every_combination(decisions), 1, _COMBINATIONS_TRIED):
        yield functools.partial(resolve, choose=choose)
    if math.prod(decision.size for decision in decisions.values()) > _COMBINATIONS_TRIED:
        rng = random.Random(0)
        for _ in range(_COMBINATIONS_TRIED):
            indices = {label: decision.draw(rng) for label, decision in decisions.items()}
            yield functools.partial(resolve, choose=by_label(indices))


def _resolve_outside_modules(arguments: object, value_of: Callable[[ValueChoiceX], object]) -> tuple[Args, Kwargs]:
    """As `resolve`, but modules stay as they are: making one again would use up automatic labels."""
    import torch

    kinds = ValueChoiceX, torch.nn.Module
    return substitute(arguments, kinds, lambda each: each if is_module(each) else value_of(each))


class Proxy(ABCMeta):
    """The metaclass of a class that stands for another, `_real`, and calls `_make` to make an instance of that.

    To `isinstance`, `issubclass` and `==` the two are one class. A subclass of a proxy is an ordinary class.
    """

    def __call__(cls, *args: object, **kwargs: object) -> object:
        if '_real' in vars(cls):
            return vars(cls)['_make'](*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        real = vars(cls).get('_real')
        return super().__instancecheck__(instance) if real is None else isinstance(instance, real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        real = vars(cls).get('_real')
        return super().__subclasscheck__(subclass) if real is None else issubclass(subclass, real)

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get('_real', cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get('_real', cls))


def proxy(real: Any, module: str, make: Callable[..., object], init: Callable[..., None]) -> Any:
    """A `Proxy` of `real`, with `init` as the constructor that its subclasses inherit."""
    metaclass = Proxy if issubclass(Proxy, type(real)) else type('Proxy', (Proxy, type(real)), {})
    members = {
        '__module__': module,
        '__doc__': real.__doc__,
        '__signature__': _Signature(),
        '__init__': init,
        '_real': real,
        '_make': staticmethod(make),
    }
    return metaclass(real.__name__, (real,), members)


class _Signature:
    """Shows the constructor's signature, which `inspect` would otherwise take from `Proxy.__call__`."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature:
        if instance is not None:
            raise AttributeError('__signature__')
        signature = inspect.signature(owner.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def trace(target: Any) -> Any:
    """Let a class or function take `ValueChoice`s, so that what it makes can be an argument of an evaluator.

    Use it as a decorator, or around someone else's class: `trace(DataLoader)(data, batch_size=ValueChoice([8, 16]))`.
    The object is made with first candidates, and made again for each trial with the chosen ones.

    Args:
        target: A class, or a function whose result can take attributes.

    Example:
        >>> from retiarii_py.space import ValueChoice
        >>> @trace
        ... class Schedule:
        ...     def __init__(self, warmup):
        ...         self.warmup = warmup
        >>> schedule = Schedule(ValueChoice([5, 10], label='warmup'))
        >>> schedule.warmup, schedule.trace_kwargs
        (5, {'warmup': ValueChoice([5, 10], label='warmup')})
    """
    if not isinstance(target, type):
        return functools.wraps(target)(lambda *args, **kwargs: _traced_call(target, None, args, kwargs))
    real: Any = target
    if getattr(real.__init__, '_traces', False):
        return real
    # Under a decorator, the class is not in its module yet. One that is there is someone else's, and stays as it is.
    if getattr(sys.modules.get(real.__module__), real.__qualname__, None) is real:
        return _traced_proxy(real)
    real.__init__ = _traced_constructor(real.__init__)
    return real


@functools.cache
def _traced_proxy(real: Any) -> Any:
    def make(*args: object, **kwargs: object) -> object:
        return _traced_call(real, real.__init__, args, kwargs)

    return proxy(real, __name__, make, _traced_constructor(real.__init__))


class _Again:
    """`trace_symbol` of an object whose class is not traced itself: makes a traced object again."""

    def __init__(self, target: Callable[..., object]) -> None:
        self.target = target

    def __call__(self, *args: object, **kwargs: object) -> object:
        return trace(self.target)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self.target == (other.target if isinstance(other, _Again) else other)

    def __hash__(self) -> int:
        return hash(self.target)


def _traced_call(target: Callable[..., object], init: Callable[..., object] | None, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = construction.with_ranges_decided((args, kwargs))
    result = call_with_values(target, args, kwargs)
    if hasattr(result, '__dict__') and not isinstance(result, type):
        remember_call(result, target, init, *_as_remembered(args, kwargs))
        vars(result)['trace_symbol'] = _Again(target)
    elif has_choices((args, kwargs)) and not construction.is_fixed():
        raise TypeError(f'{target.__name__} returns a {type(result).__name__}, which cannot remember its choices.')
    return result


def _as_remembered(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return resolve((args, kwargs), construction.fixed_index) if construction.is_fixed() else (args, kwargs)


def _traced_constructor(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        _traced_init(self, init, args, kwargs)

    __init__._traces = True  # type: ignore[attr-defined]
    return __init__


def _traced_init(instance: object, init: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
    if peek(_TRACING) is instance:  # a traced subclass calling `super().__init__`
        return init(instance, *args, **kwargs)
    args, kwargs = construction.with_ranges_decided((args, kwargs))
    with ContextStack(_TRACING, instance):
        call_with_values(functools.partial(init, instance), args, kwargs)
    if inspect.unwrap(type(instance).__init__) is inspect.unwrap(init):
        remember_call(instance, type(instance), init, *_as_remembered(args, kwargs))
    elif has_choices((args, kwargs)) and not construction.is_fixed():
        vars(instance)['_layer_arguments'] = args, kwargs  # of a base class: they are found, but cannot remake it
