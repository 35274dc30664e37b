"""`@model_wrapper`: the constructor of a search space, run unfixed or for one sample."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..errors import SampleError, SpaceError, UndecidedChoiceError
from . import construction as constructions
from .blueprint import REQUEST, Blueprint, Blueprints
from .construction import CONSTRUCTION, FIXED, Construction, Reservations, fixed_index, missing_label
from .context import ContextStack, hidden, peek
from .decision import following
from .expressions import ValueChoiceX, resolve
from .guards import Branching
from .labels import NAMESPACE, ModelNamespace
from .misuse import explaining_misuse
from .scan import decisions_in
from .structure import fresh
from .tracing import remember_call

BLUEPRINTS = 'blueprints'
_BUILDING = 'module under construction'
_NOT_THE_USERS = frozenset({'_modules', '_parameters', '_buffers', 'trace_args', 'trace_kwargs'})
_Class = TypeVar('_Class', bound=type)


class Unbuilt:
    """Marks the stand-in for a layer whose constructor failed in a fixed build, where it may yet go unchosen."""

    error: Exception


class _ClassItself:
    """`__wrapped__` of a class that is changed in place."""

    def __get__(self, instance: object, owner: type) -> type:
        # Before Python 3.11.9, `inspect.unwrap` follows the attribute on classes too, and would go round for ever.
        if instance is not None or sys._getframe(1).f_code is inspect.unwrap.__code__:
            raise AttributeError('__wrapped__')
        return owner


def model_wrapper(cls: _Class) -> _Class:
    """Make a module class a search space: scope its automatic labels and remember its arguments.

    The class is changed in place, so it pickles and `super()` works as before. Its subclasses are spaces too.
    """
    import torch

    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise TypeError(f'@model_wrapper goes on a subclass of torch.nn.Module, not on {cls!r}.')
    space: Any = cls
    if not is_space(space):
        own_hook = vars(space).get('__init_subclass__')

        def __init_subclass__(subclass: type, **kwargs: Any) -> None:
            hook = own_hook.__get__(None, subclass) if own_hook else super(space, subclass).__init_subclass__  # type: ignore[arg-type]
            hook(**kwargs)
            _wrap_constructor(subclass)

        space.__init_subclass__ = classmethod(__init_subclass__)
        space.__wrapped__ = _ClassItself()
        space._is_model_wrapper = True
    _wrap_constructor(space)
    return cls


def is_space(model: object) -> bool:
    """Whether `model`, a class or an instance, has `@model_wrapper`."""
    return getattr(model if isinstance(model, type) else type(model), '_is_model_wrapper', False)


def _wrap_constructor(cls: Any) -> None:
    init = cls.__init__
    if getattr(init, '_opens_scope', False):
        return

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _construct(self, init, args, kwargs)

    __init__._opens_scope = True  # type: ignore[attr-defined]
    cls.__init__ = __init__


def _construct(model: Any, init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if peek(_BUILDING) is model:  # a subclass calling `super().__init__`
        return init(model, *args, **kwargs)
    given = fresh(args), fresh(kwargs)

    def run() -> None:
        with ContextStack(_BUILDING, model), ModelNamespace():
            values = resolve((args, kwargs), fixed_index) if constructions.is_fixed() else (args, kwargs)
            init(model, *values[0], **values[1])
        remember_call(model, type(model), init, *given)

    if constructions.current() is not None:
        return run()
    sample, request, blueprints = peek(FIXED), peek(REQUEST), peek(BLUEPRINTS)
    with hidden(NAMESPACE, REQUEST, BLUEPRINTS):
        if sample is None:
            unfixed = request or Construction(None)
            with ContextStack(CONSTRUCTION, unfixed), explaining_misuse(unfixed.decisions):
                run()
            vars(model)['_blueprint'] = Blueprint.of(model, unfixed)
        else:
            _FixedBuild(sample, blueprints or Blueprints(type(model), *given)).run(model, run)


class _FixedBuild:
    """One candidate's construction, which consults the unfixed build only when it has to."""

    def __init__(self, sample: Mapping[str, Any], blueprints: Blueprints) -> None:
        self.sample = sample
        self.blueprints = blueprints
        self.construction = Construction(sample, unfixed_reservations=self._reservations)

    def run(self, model: Any, construct: Callable[[], None]) -> None:
        with ContextStack(CONSTRUCTION, self.construction):
            try:
                construct()
                _settle_leftovers(model)
            except SampleError:
                raise
            except Exception:
                self._check_missing_labels()  # a placeholder may be the cause
                raise
        self._check_missing_labels()
        if self.construction.decisions and self._blueprint and (failure := self._blueprint.failure):
            raise SampleError(
                f'The sample lacks {list(self.construction.decisions)}, and no search can find them: with these values '
                f'of its ModelParameterChoices and the other choices undecided, the constructor raises {failure}'
            )

    @functools.cached_property
    def _blueprint(self) -> Blueprint | None:
        try:
            return self.blueprints.select(following(self.sample))[0]
        except UndecidedChoiceError:  # this class can only be built fixed
            return None

    def _reservations(self) -> Reservations:
        return self._blueprint.reservations if self._blueprint else {}

    def _check_missing_labels(self) -> None:
        if not (missing := self.construction.decisions):
            return
        blueprint = self._blueprint or Blueprint({})
        used = [decision for decision, _ in blueprint.walk(following(self.sample)).values()]
        unknown = [decision for label, decision in missing.items() if label not in blueprint.decisions]
        for decision in used if blueprint.failure else used + unknown:
            if decision.label not in self.sample:
                raise missing_label(decision, self.sample, blueprint.decisions) from None


def _settle_leftovers(model: Any) -> None:
    """Deal with choices that were made before the constructor ran, and so were not fixed when they were made."""
    for name, module in model.named_modules():
        if isinstance(module, Unbuilt):
            raise module.error
        fields = vars(module)
        if isinstance(module, Branching) or '_layer_arguments' in fields:
            raise made_outside(name, next(iter(decisions_in(module)), ''))
        for key, value in fields.items():
            holds_values = isinstance(value, (list, tuple, dict)) and value and key not in _NOT_THE_USERS
            if holds_values or isinstance(value, ValueChoiceX):
                fields[key] = resolve(value, fixed_index)


def made_outside(name: str, label: str) -> SpaceError:
    """The error for a module with choices that the space's constructor did not create."""
    return SpaceError(
        f'The module {name!r} holds the choice {label!r} but was created outside the constructor of the space, so it '
        'cannot be built again for each candidate. Create it in __init__, or pass in a function that creates it.'
    )
