"""`ValueChoice` and the lazy expressions made from it."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from .._util.frames import user_line
from ..errors import SampleError, SpaceError, UndecidedChoiceError
from . import construction
from .decision import Chooser, Decision
from .formulas import Expression, assembled, conditional, flattened, parts_of, possible_values, written
from .guards import Branch, Picked
from .labels import label_or_next
from .ranges import RangeDecision, decision_among
from .scan import decisions_in
from .structure import Args, instances_in, substitute

_Memo: TypeAlias = dict[int, object]
"""The results of the sub-expressions met so far, by id. One that a formula uses twice is computed once."""

_UNDEFINED = object()


def _binary(function: Callable[..., object], symbol: str, reflected: bool = False) -> Any:
    def method(self: ValueChoiceX, other: object) -> ValueChoiceX:
        return ValueChoiceX(function, f'{{}} {symbol} {{}}', (other, self) if reflected else (self, other))

    return method


def _unary(function: Callable[..., object], template: str) -> Callable[[ValueChoiceX], ValueChoiceX]:
    def method(self: ValueChoiceX) -> ValueChoiceX:
        return ValueChoiceX(function, template, (self,))

    return method


def _refused(use: str, advice: str) -> Any:
    def method(self: ValueChoiceX, *args: object) -> NoReturn:
        raise self._undecided(use, advice)

    return method


_conditional = conditional  # pickles of the first release have it under this name


def _lazy(function: Callable[..., object], template: str, *arguments: object) -> Any:
    """An expression for `function(*arguments)`, or its result if no argument is undecided."""
    if any(isinstance(argument, ValueChoiceX) for argument in arguments):
        return ValueChoiceX(function, template, arguments)
    return function(*arguments)


def _extreme(function: Callable[..., object], values: tuple[Any, ...]) -> Any:
    if len(values) == 1:
        values = tuple(values[0])
    if len(values) == 1:
        return values[0]
    return _lazy(function, f'{function.__name__}({", ".join(["{}"] * len(values))})', *values)


_PLAIN_VALUE = 'use nn.ModelParameterChoice, which returns a plain value'
LAYER_ADVICE = f'take the layer from retiarii_py.nn instead of torch.nn, or {_PLAIN_VALUE}'


class ValueChoiceX(Expression):
    """A value that depends on choices not yet made. Operators on it give further expressions.

    Args:
        function: Computes the value from the values of `arguments`.
        template: How the formula is written, with `{}` for each argument.
        arguments: Plain values and other expressions.
    """

    __array_ufunc__ = None  # NumPy operands defer to the reflected operators below

    def __init__(self, function: Callable[..., object], template: str, arguments: Args) -> None:
        self._function = function
        self._template = template
        self._arguments = arguments
        firsts = [each._first if isinstance(each, ValueChoiceX) else each for each in arguments]
        self._first: object = _UNDEFINED
        """The result for the first candidates. It is computed only so that a wrong formula fails where it stands."""
        if all(each is not _UNDEFINED for each in firsts):
            try:
                self._first = function(*firsts)  # a TypeError belongs to the line that wrote the expression
            except ArithmeticError:
                return  # other candidates may do better

    def __reduce__(self) -> tuple[object, ...]:
        return assembled, (ValueChoiceX, flattened(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Only pickles of the first release have a state."""
        vars(self).update({'_first': _UNDEFINED, **state})

    def __deepcopy__(self, memo: _Memo) -> ValueChoiceX:
        return self  # immutable

    def inner_choices(self) -> Iterator[ValueChoice]:
        """Every `ValueChoice` in the formula, left to right, once per appearance."""
        return (each for each in self._appearances() if isinstance(each, ValueChoice))

    def _appearances(self) -> Iterator[object]:
        """The formula in postfix notation."""
        stack: list[tuple[object, bool]] = [(self, False)]
        while stack:
            part, is_expanded = stack.pop()
            if is_expanded or not isinstance(part, ValueChoiceX):
                yield part
            else:
                stack += [(part, True), *((each, False) for each in reversed(part._arguments))]

    def evaluate(self, values: Iterable[object]) -> Any:
        """The result when the choices of `inner_choices()` take `values`, in that order."""
        remaining = iter(values)
        results: list[object] = []
        for part in self._appearances():
            if isinstance(part, ValueChoice):
                value = next(remaining, _UNDEFINED)
                if value is _UNDEFINED:
                    raise SampleError(f'No value is left for {part!r}.')
                results.append(part.candidates[part._decision.index(value)])
            elif isinstance(part, ValueChoiceX):
                count = len(part._arguments)
                results[-count:] = [part._function(*results[-count:])]
            else:
                results.append(part)
        return results[0]

    def dry_run(self) -> Any:
        """The result when every choice takes its first candidate."""
        return self._resolve(lambda decision: 0, {})

    def all_options(self) -> Iterator[Any]:
        """The result for each combination of the labels in the formula. A `ValueRange` needs a step for this."""
        decisions = decisions_in(self)
        for decision in decisions.values():
            if isinstance(decision, RangeDecision) and decision.continuous:
                raise SpaceError(f'{decision.label!r} has no step, so its values cannot be listed, at {user_line()}.')
        for choose in every_combination(decisions):
            yield self._resolve(choose, {})

    def _possible_values(self) -> Iterable[Any]:
        """Every result, some perhaps more than once. A range that is too long to list is only sampled."""
        leaves = [part for part in parts_of(self) if isinstance(part, ValueChoice)]
        is_nested = any(leaf._decision.listable and has_choices(leaf.candidates) for leaf in leaves)
        return self.all_options() if is_nested else possible_values(self)

    def _resolve(self, choose: Chooser, memo: _Memo) -> Any:
        stack = [self]
        while stack:
            part = stack.pop()
            if id(part) in memo:
                continue
            waiting = [each for each in part._needed(memo) if isinstance(each, ValueChoiceX) and id(each) not in memo]
            if waiting:
                stack += [part, *reversed(waiting)]
            else:
                memo[id(part)] = part._computed(choose, memo)
        return memo[id(self)]

    def _needed(self, memo: _Memo) -> Args:
        """The arguments to resolve next. The choices of a branch that is not taken must not be asked for."""
        if not self._arguments or self._function is not conditional:
            return self._arguments
        true, predicate, false = self._arguments
        if isinstance(predicate, ValueChoiceX) and id(predicate) not in memo:
            return (predicate,)
        return (true if memo.get(id(predicate), predicate) else false,)

    def _computed(self, choose: Chooser, memo: _Memo) -> Any:
        """The result, once `memo` has those of the arguments that it needs."""
        if self._function is conditional:
            [taken] = self._needed(memo)
            return substitute(taken, ValueChoiceX, lambda inner: inner._resolve(choose, memo))
        return self._function(*(memo[id(each)] if isinstance(each, ValueChoiceX) else each for each in self._arguments))

    def _branches(self) -> Iterable[Branch]:
        if self._function is conditional:
            true, predicate, false = self._arguments
            if isinstance(predicate, ValueChoiceX):
                return [('', None, predicate), ('', Holds(predicate), true), ('', Holds(predicate, False), false)]
        return [('', None, argument) for argument in self._arguments]

    def _labels(self) -> list[str]:
        return list(dict.fromkeys(part.label for part in parts_of(self) if isinstance(part, ValueChoice)))

    def _undecided(self, use: str, advice: str) -> UndecidedChoiceError:
        labels = ', '.join(map(repr, self._labels()))
        return UndecidedChoiceError(
            f'The ValueChoice {labels} has no value yet, so it cannot be {use}, at {user_line()}. Instead, {advice}.'
        )

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        culprit = instances_in((args, kwargs), ValueChoiceX)[0]
        raise culprit._undecided(f'passed to torch ({getattr(function, "__name__", function)})', LAYER_ADVICE)

    @staticmethod
    def to_int(value: object) -> Any:
        """Lazy `int(value)`."""
        return _lazy(int, 'int({})', value)

    @staticmethod
    def to_float(value: object) -> Any:
        """Lazy `float(value)`."""
        return _lazy(float, 'float({})', value)

    @staticmethod
    def condition(pred: object, true: object, false: object) -> Any:
        """Lazy `true if pred else false`."""
        if not isinstance(pred, ValueChoiceX):
            return true if pred else false
        return ValueChoiceX(conditional, '{} if {} else {}', (true, pred, false))

    @staticmethod
    def max(*values: Any) -> Any:
        """Lazy `max`, of several values or of one iterable."""
        return _extreme(builtins.max, values)

    @staticmethod
    def min(*values: Any) -> Any:
        """Lazy `min`, of several values or of one iterable."""
        return _extreme(builtins.min, values)

    def __round__(self, ndigits: object = None) -> ValueChoiceX:
        if ndigits is None:
            return ValueChoiceX(round, 'round({})', (self,))
        return ValueChoiceX(round, 'round({}, {})', (self, ndigits))

    def __getitem__(self, key: object) -> ValueChoiceX:
        return ValueChoiceX(operator.getitem, '{}[{}]', (self, key))

    def __divmod__(self, other: object) -> tuple[ValueChoiceX, ValueChoiceX]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[ValueChoiceX, ValueChoiceX]:
        return other // self, other % self

    def __repr__(self) -> str:
        return written(self, repr)

    __add__, __radd__ = _binary(operator.add, '+'), _binary(operator.add, '+', True)
    __sub__, __rsub__ = _binary(operator.sub, '-'), _binary(operator.sub, '-', True)
    __mul__, __rmul__ = _binary(operator.mul, '*'), _binary(operator.mul, '*', True)
    __matmul__, __rmatmul__ = _binary(operator.matmul, '@'), _binary(operator.matmul, '@', True)
    __truediv__, __rtruediv__ = _binary(operator.truediv, '/'), _binary(operator.truediv, '/', True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, '//'), _binary(operator.floordiv, '//', True)
    __mod__, __rmod__ = _binary(operator.mod, '%'), _binary(operator.mod, '%', True)
    __pow__, __rpow__ = _binary(operator.pow, '**'), _binary(operator.pow, '**', True)
    __lshift__, __rlshift__ = _binary(operator.lshift, '<<'), _binary(operator.lshift, '<<', True)
    __rshift__, __rrshift__ = _binary(operator.rshift, '>>'), _binary(operator.rshift, '>>', True)
    __and__, __rand__ = _binary(operator.and_, '&'), _binary(operator.and_, '&', True)
    __or__, __ror__ = _binary(operator.or_, '|'), _binary(operator.or_, '|', True)
    __xor__, __rxor__ = _binary(operator.xor, '^'), _binary(operator.xor, '^', True)
    __lt__, __le__ = _binary(operator.lt, '<'), _binary(operator.le, '<=')
    __gt__, __ge__ = _binary(operator.gt, '>'), _binary(operator.ge, '>=')
    __eq__, __ne__ = _binary(operator.eq, '=='), _binary(operator.ne, '!=')
    __hash__ = object.__hash__
    __neg__, __pos__ = _unary(operator.neg, '-{}'), _unary(operator.pos, '+{}')
    __invert__, __abs__ = _unary(operator.invert, '~{}'), _unary(abs, 'abs({})')
    __floor__, __ceil__ = _unary(math.floor, 'math.floor({})'), _unary(math.ceil, 'math.ceil({})')
    __bool__ = _refused(
        'tested as true or false (if, and, or, min, max, or a check inside a layer)',
        f'write ValueChoice.condition, ValueChoice.min or ValueChoice.max; {LAYER_ADVICE}',
    )
    __index__ = _refused('used as an integer (range, an index, a size)', f'write nn.Repeat; {LAYER_ADVICE}')
    __int__ = __trunc__ = _refused('converted by int()', f'write ValueChoice.to_int; {LAYER_ADVICE}')
    __float__ = _refused('converted to a float', f'write ValueChoice.to_float; {LAYER_ADVICE}')
    __call__ = _refused('called', f'write nn.LayerChoice, or {_PLAIN_VALUE}')


class ValueChoice(ValueChoiceX):
    """One of several values, for the argument of a layer or of an evaluator.

    While a sample is fixed, the call returns the chosen value itself.

    Args:
        candidates: The values to choose from, in order.
        prior: The probability with which a random draw takes each. By default all are as likely.
        label: Its name in a sample. Choices with one label share a decision. By default it is numbered.

    Example:
        >>> width = ValueChoice([16, 32], label='width')
        >>> list((width * 2 + 1).all_options())
        [33, 65]
    """

    _template = 'ValueChoice()'

    def __new__(
        cls, candidates: Iterable[object], *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> Any:
        decision = decision_among(label_or_next(label), 'value', candidates, prior)
        if construction.is_fixed():
            return resolve(decision.candidates[construction.fixed_index(decision)], construction.fixed_index)
        construction.register(decision)
        return _leaf(decision)

    def __init__(
        self, candidates: Iterable[object], *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> None:
        pass  # `__new__` has done it all, since `candidates` may not be read twice

    def __reduce__(self) -> tuple[object, ...]:
        return _leaf, (self._decision, type(self))

    @property
    def label(self) -> str:
        """The name of the decision."""
        return self._decision.label

    @property
    def candidates(self) -> list[Any]:
        """The values to choose from."""
        return self._decision.candidates

    @property
    def prior(self) -> list[float]:
        """The probability with which a random draw takes each candidate."""
        return self._decision.prior or [1 / self._decision.size for _ in self.candidates]

    def _computed(self, choose: Chooser, memo: _Memo) -> Any:
        return resolve(self.candidates[choose(self._decision)], choose)

    def _branches(self) -> Iterable[Branch]:
        yield '', None, self._decision
        if isinstance(self._decision, RangeDecision):
            return
        for index, candidate in enumerate(self.candidates):
            if isinstance(candidate, (ValueChoiceX, list, tuple, dict)):
                yield '', Picked(self._decision, index), candidate

    def __repr__(self) -> str:
        decision = self._decision
        if not isinstance(decision, RangeDecision):
            return f'ValueChoice({self.candidates!r}, label={self.label!r})'
        arguments = f'{decision.low}, {decision.high}, log={decision.log}, step={decision.step}'
        return f'ValueRange({arguments}, label={self.label!r})'


def _leaf(decision: Decision, cls: type[ValueChoice] = ValueChoice) -> ValueChoice:
    """The `ValueChoice` of a decision that exists already. It takes no label and is not registered."""
    choice = object.__new__(cls)
    choice._decision = decision
    choice._first = resolve(decision.candidates[0], lambda inner: 0)
    return choice


def relabelled(choice: ValueChoiceX, labels: Mapping[str, str]) -> ValueChoiceX:
    """A copy of an expression, with its choices renamed as `labels` says."""
    copies: dict[int, ValueChoiceX] = {}

    def rename(value: object) -> Any:
        return substitute(
            value, ValueChoiceX, lambda part: copies[id(part)] if id(part) in copies else relabelled(part, labels)
        )

    for part in parts_of(choice):
        if not isinstance(part, ValueChoice):
            copies[id(part)] = ValueChoiceX(part._function, part._template, rename(part._arguments))
            continue
        label = labels.get(part.label, part.label)
        if isinstance(part._decision, RangeDecision):
            copies[id(part)] = _leaf(part._decision.renamed(label, 'value'), type(part))
        else:
            copies[id(part)] = _leaf(Decision(label, 'value', rename(part.candidates), part._decision.prior))
    return copies[id(choice)]


@dataclass(frozen=True, eq=False)
class Holds:
    """Holds when the truth of `expression` is `wanted`."""

    expression: ValueChoiceX
    wanted: bool = True

    def holds(self, choose: Chooser) -> bool:
        return bool(self.expression._resolve(choose, {})) == self.wanted

    def describe(self) -> dict[str, Any]:
        formula = written(self.expression, lambda choice: choice.label)
        return {'labels': self.expression._labels(), 'formula': formula if self.wanted else f'not ({formula})'}


def by_label(indices: Mapping[str, int]) -> Chooser:
    """The chooser that looks each label up in `indices`."""
    return lambda decision: indices[decision.label]


def every_combination(decisions: Mapping[str, Decision]) -> Iterator[Chooser]:
    """A chooser for each combination of the options of `decisions`, the first options first."""
    indices = dict.fromkeys(decisions, 0)  # an odometer: `itertools.product` would list each decision's options
    while True:
        yield by_label(dict(indices))
        for label in reversed(indices):
            indices[label] = (indices[label] + 1) % decisions[label].size
            if indices[label]:
                break
        else:
            return


def first_value(expression: ValueChoiceX) -> Any:
    """`expression.dry_run()`, which is mostly known since the expression was made."""
    is_known = expression._first is not _UNDEFINED and not has_choices(expression._first)
    return expression._first if is_known else expression.dry_run()


def resolve(value: object, choose: Chooser) -> Any:
    """`value` with every expression in it, at any depth, replaced by its result."""
    return substitute(value, ValueChoiceX, lambda expression: expression._resolve(choose, {}))


def has_choices(value: object) -> bool:
    """Whether `resolve` would change `value`."""
    return bool(instances_in(value, ValueChoiceX))
