"""`ValueChoice` and the lazy expressions made from it."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from .._util.frames import user_line
from ..errors import SampleError, UndecidedChoiceError
from . import construction
from .decision import Chooser, Decision
from .guards import Branching, Guard, Picked
from .labels import label_or_next
from .structure import substitute

_UNDEFINED = object()


def _binary(function: Callable[[Any, Any], Any], symbol: str, reflected: bool = False) -> Any:
    def method(self: ValueChoiceX, other: Any) -> ValueChoiceX:
        return ValueChoiceX(function, f'{{}} {symbol} {{}}', (other, self) if reflected else (self, other))

    return method


def _unary(function: Callable[[Any], Any], template: str) -> Any:
    def method(self: ValueChoiceX) -> ValueChoiceX:
        return ValueChoiceX(function, template, (self,))

    return method


def _refused(use: str, advice: str) -> Any:
    def method(self: ValueChoiceX, *args: Any) -> NoReturn:
        raise self._undecided(use, advice)

    return method


def _conditional(true: Any, predicate: Any, false: Any) -> Any:
    return true if predicate else false


def _lazy(function: Callable[..., Any], template: str, *arguments: Any) -> Any:
    if any(isinstance(argument, ValueChoiceX) for argument in arguments):
        return ValueChoiceX(function, template, arguments)
    return function(*arguments)


def _extreme(function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    if len(values) == 1:
        values = tuple(values[0])
    if len(values) == 1:
        return values[0]
    return _lazy(function, f'{function.__name__}({", ".join(["{}"] * len(values))})', *values)


_PLAIN_VALUE = 'use nn.ModelParameterChoice, which returns a plain value'
LAYER_ADVICE = f'take the layer from retiarii_py.nn instead of torch.nn, or {_PLAIN_VALUE}'


class ValueChoiceX(Branching):
    """A value that depends on choices not yet made. Operators on it give further expressions."""

    __array_ufunc__ = None  # NumPy operands defer to the reflected operators below

    def __init__(self, function: Callable[..., Any], template: str, arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._template = template
        self._arguments = arguments
        firsts = [each._first if isinstance(each, ValueChoiceX) else each for each in arguments]
        self._first: Any = _UNDEFINED
        if all(each is not _UNDEFINED for each in firsts):
            try:
                self._first = function(*firsts)  # a TypeError belongs to the line that wrote the expression
            except ArithmeticError:
                return  # other candidates may do better

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not _UNDEFINED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({'_first': _UNDEFINED, **state})

    def __deepcopy__(self, memo: dict[int, Any]) -> ValueChoiceX:
        return self  # immutable

    def inner_choices(self) -> Iterator[ValueChoice]:
        """Every `ValueChoice` in the formula, left to right, once per appearance."""
        for argument in self._arguments:
            if isinstance(argument, ValueChoiceX):
                yield from argument.inner_choices()

    def evaluate(self, values: Iterable[Any]) -> Any:
        """The result when the choices of `inner_choices()` take `values`, in that order."""
        return self._evaluate(iter(values))

    def _evaluate(self, values: Iterator[Any]) -> Any:
        return self._function(*(each._evaluate(values) if isinstance(each, ValueChoiceX) else each
                                for each in self._arguments))  # fmt: skip

    def dry_run(self) -> Any:
        """The result when every choice takes its first candidate."""
        return self._resolve(lambda decision: 0, {})

    def all_options(self) -> Iterator[Any]:
        """The result for each combination of the labels in the formula."""
        from .scan import decisions_in

        decisions = decisions_in(self)
        for indices in itertools.product(*(range(decision.size) for decision in decisions.values())):
            yield self._resolve(by_label(dict(zip(decisions, indices, strict=True))), {})

    def _resolve(self, choose: Chooser, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:

            def value(argument: Any) -> Any:
                return argument._resolve(choose, memo) if isinstance(argument, ValueChoiceX) else argument

            if self._function is _conditional:
                true, predicate, false = self._arguments
                memo[id(self)] = resolve(true if value(predicate) else false, choose)
            else:
                memo[id(self)] = self._function(*map(value, self._arguments))
        return memo[id(self)]

    def _branches(self) -> Iterable[tuple[str, Guard | None, object]]:
        if self._function is _conditional and isinstance(self._arguments[1], ValueChoiceX):
            true, predicate, false = self._arguments
            return [('', None, predicate), ('', Holds(predicate), true), ('', Holds(predicate, False), false)]
        return [('', None, argument) for argument in self._arguments]

    def _labels(self) -> list[str]:
        return list(dict.fromkeys(choice.label for choice in self.inner_choices()))

    def _undecided(self, use: str, advice: str) -> UndecidedChoiceError:
        labels = ', '.join(map(repr, self._labels()))
        return UndecidedChoiceError(
            f'The ValueChoice {labels} has no value yet, so it cannot be {use}, at {user_line()}. Instead, {advice}.'
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found: list[ValueChoiceX] = []
        substitute((args, kwargs), ValueChoiceX, found.append)
        raise found[0]._undecided(f'passed to torch ({getattr(function, "__name__", function)})', LAYER_ADVICE)

    @staticmethod
    def to_int(value: Any) -> Any:
        """Lazy `int(value)`."""
        return _lazy(int, 'int({})', value)

    @staticmethod
    def to_float(value: Any) -> Any:
        """Lazy `float(value)`."""
        return _lazy(float, 'float({})', value)

    @staticmethod
    def condition(pred: Any, true: Any, false: Any) -> Any:
        """Lazy `true if pred else false`."""
        if not isinstance(pred, ValueChoiceX):
            return true if pred else false
        return ValueChoiceX(_conditional, '{} if {} else {}', (true, pred, false))

    @staticmethod
    def max(*values: Any) -> Any:
        """Lazy `max`, of several values or of one iterable."""
        return _extreme(builtins.max, values)

    @staticmethod
    def min(*values: Any) -> Any:
        """Lazy `min`, of several values or of one iterable."""
        return _extreme(builtins.min, values)

    def __round__(self, ndigits: Any = None) -> ValueChoiceX:
        if ndigits is None:
            return ValueChoiceX(round, 'round({})', (self,))
        return ValueChoiceX(round, 'round({}, {})', (self, ndigits))

    def __getitem__(self, key: Any) -> ValueChoiceX:
        return ValueChoiceX(operator.getitem, '{}[{}]', (self, key))

    def __divmod__(self, other: Any) -> tuple[ValueChoiceX, ValueChoiceX]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[ValueChoiceX, ValueChoiceX]:
        return other // self, other % self

    def __repr__(self) -> str:
        # An operand needs no brackets where the template's own, or a comma, already enclose it.
        call = self._template.endswith(')')
        return self._template.format(*(f'({each!r})' if _is_infix(each) and not call else repr(each)
                                       for each in self._arguments))  # fmt: skip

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


def _is_infix(value: object) -> bool:
    return isinstance(value, ValueChoiceX) and not value._template.endswith((')', ']'))


class ValueChoice(ValueChoiceX):
    """One of several values, for the argument of a layer or of an evaluator.

    While a sample is fixed, the call returns the chosen value itself.

    >>> width = ValueChoice([16, 32], label='width')
    >>> list((width * 2 + 1).all_options())
    [33, 65]
    """

    _template = 'ValueChoice()'

    def __new__(
        cls, candidates: Iterable[Any], *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> Any:
        decision = Decision(label_or_next(label), 'value', candidates, prior)
        if construction.is_fixed():
            return resolve(decision.candidates[construction.fixed_index(decision)], construction.fixed_index)
        construction.register(decision)
        return _leaf(decision)

    def __init__(
        self, candidates: Iterable[Any], *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> None:
        self._decision: Decision  # set by `__new__`, which may not read `candidates` twice

    def __reduce__(self) -> tuple[Any, ...]:
        return _leaf, (self._decision,)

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
        return self._decision.prior or [1 / len(self.candidates)] * len(self.candidates)

    def inner_choices(self) -> Iterator[ValueChoice]:
        yield self

    def _evaluate(self, values: Iterator[Any]) -> Any:
        value = next(values, _UNDEFINED)
        if value is _UNDEFINED:
            raise SampleError(f'No value is left for {self!r}.')
        return self.candidates[self._decision.index(value)]

    def _resolve(self, choose: Chooser, memo: dict[int, Any]) -> Any:
        return resolve(self.candidates[choose(self._decision)], choose)

    def _branches(self) -> Iterable[tuple[str, Guard | None, object]]:
        yield '', None, self._decision
        for index, candidate in enumerate(self.candidates):
            if isinstance(candidate, (ValueChoiceX, list, tuple, dict)):
                yield '', Picked(self._decision, index), candidate

    def __repr__(self) -> str:
        return f'ValueChoice({self.candidates!r}, label={self.label!r})'


def _leaf(decision: Decision) -> ValueChoice:
    choice = object.__new__(ValueChoice)
    choice._decision = decision
    choice._first = resolve(decision.candidates[0], lambda inner: 0)
    return choice


def relabelled(choice: ValueChoiceX, labels: Mapping[str, str]) -> ValueChoiceX:
    """A copy of an expression, with its choices renamed as `labels` says."""

    def rename(value: Any) -> Any:
        return substitute(value, ValueChoiceX, lambda inner: relabelled(inner, labels))

    if isinstance(choice, ValueChoice):
        label = labels.get(choice.label, choice.label)
        return _leaf(Decision(label, 'value', rename(choice.candidates), choice._decision.prior))
    return ValueChoiceX(choice._function, choice._template, rename(choice._arguments))


@dataclass(frozen=True, eq=False)
class Holds:
    """Holds when the truth of `expression` is `wanted`."""

    expression: ValueChoiceX
    wanted: bool = True

    def holds(self, choose: Chooser) -> bool:
        return bool(self.expression._resolve(choose, {})) == self.wanted

    def describe(self) -> dict[str, Any]:
        formula = repr(self.expression)
        for choice in self.expression.inner_choices():
            formula = formula.replace(repr(choice), choice.label)
        return {'labels': self.expression._labels(), 'formula': formula if self.wanted else f'not ({formula})'}


def by_label(indices: Mapping[str, int]) -> Chooser:
    """The chooser that looks each label up in `indices`."""
    return lambda decision: indices[decision.label]


def resolve(value: Any, choose: Chooser) -> Any:
    """`value` with every expression in it, at any depth, replaced by its result."""
    return substitute(value, ValueChoiceX, lambda expression: expression._resolve(choose, {}))


def has_choices(value: Any) -> bool:
    """Whether `resolve` would change `value`."""
    found: list[ValueChoiceX] = []

    def note(expression: ValueChoiceX) -> ValueChoiceX:
        found.append(expression)
        return expression

    substitute(value, ValueChoiceX, note)
    return bool(found)
