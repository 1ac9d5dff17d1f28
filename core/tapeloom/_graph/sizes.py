"""Sizes that follow free axes, as formulas that carry their own arithmetic.

A `Size` is a polynomial with whole coefficients. Its variables, called atoms, are the free axes,
quotients that are rounded down, and max(a, 0). Minima, remainders and Python's clamping of slices
can all be written with those, so two sizes that are worked out in different ways usually come out
as the same formula. A result that turns out to be constant is a plain `int`.
"""

import collections
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import attrs
import numpy as np

from tapeloom._base.forks import cached
from tapeloom._graph import conditions

_LARGE = 2**20
_unknowns = itertools.count()


@attrs.frozen(cache_hash=True)
class _Atom:
    """A variable of a polynomial. Its text identifies it, and `least` is a free one's minimum."""

    text: str
    kind: Literal["free", "quotient", "positive part"] = attrs.field(default="free", eq=False)
    operands: tuple["Length", ...] = attrs.field(default=(), eq=False)
    least: float = attrs.field(default=0, eq=False)
    name: str | None = attrs.field(default=None, eq=False)


_Product: TypeAlias = tuple[_Atom, ...]
_Terms: TypeAlias = Mapping[_Product, int]


def _arithmetic(
    whole: Callable[["Length", "Length"], "Length"] | None,
    other: Callable[[object, object], object],
) -> tuple[Callable[["Size", object], Any], Callable[["Size", object], Any]]:
    """Return an operator and its reflection: `whole` on whole numbers, and `other` on the rest."""

    def apply(*operands: Any) -> Any:
        if whole and all(isinstance(x, Size | numbers.Integral) for x in operands):
            return whole(*(x if isinstance(x, Size) else int(x) for x in operands))
        if not all(isinstance(x, Size | numbers.Real) for x in operands):
            return NotImplemented
        return other(*map(_as_array, operands))

    return apply, lambda size, left: apply(left, size)


def _comparison(difference: Callable[[Any, Any], "Length"]) -> Callable[["Size", object], bool]:
    """Return a comparison that holds where `difference` is 0 or more."""

    def compare(size: "Size", other: Any) -> Any:
        if isinstance(other, Size | numbers.Integral):
            return _is_not_negative(difference(size, other))
        return int(size) if isinstance(other, numbers.Real) else NotImplemented

    return compare


class Size:
    """The size of an axis that follows the model's free axes. It calculates as an int does.

    A comparison that holds at some sizes only is settled as `conditions` describes. Whatever needs
    a plain number, such as `range(size)`, raises `FreeSizeError`.
    """

    def __init__(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        # Doubled, since -1 hashes as -2 does, and a collision in a dict would count as a question.
        self._hash = hash(frozenset((product, 2 * c) for product, c in terms.items()))

    @classmethod
    def axis(cls, name: str | None, place: str = "") -> "Size":
        """Return a free axis, which is 1 or more. One without a name is known by its `place`."""
        return cls({(_Atom(place if name is None else repr(name), least=1, name=name),): 1})

    @classmethod
    def unknown(cls, least: float = 0) -> "Size":
        """Return a new size of which nothing is known, but that it equals itself."""
        return cls({(_Atom(f"unknown{next(_unknowns)}", least=least),): 1})

    @property
    def name(self) -> str | None:
        """The name of the free axis that it is, if it is one."""
        ((product, coefficient), *others) = self._terms.items()
        return product[0].name if (len(product), coefficient, others) == (1, 1, []) else None

    @cached
    def axes(self) -> tuple["Size", ...]:
        """The free axes and unknown sizes that it follows."""
        atoms = [atom for product in self._terms for atom in product]
        own = [Size({(atom,): 1}) for atom in atoms if atom.kind == "free"]
        return free_axes([*(size for atom in atoms for size in atom.operands)], own)

    __add__, __radd__ = _arithmetic(lambda a, b: _sum(a, b, 1), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _sum(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda a, b: _product(a, b), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _quotient(a, b), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    _power, __rpow__ = _arithmetic(None, operator.pow)
    __ge__, __gt__ = _comparison(lambda a, b: a - b), _comparison(lambda a, b: a - b - 1)
    __le__, __lt__ = _comparison(lambda a, b: b - a), _comparison(lambda a, b: b - a - 1)

    def __pow__(self, exponent: Any) -> Any:
        is_whole = isinstance(exponent, int) and exponent >= 0
        return math.prod([self] * exponent) if is_whole else self._power(exponent)

    def __divmod__(self, divisor: "Length") -> tuple["Length", "Length"]:
        return self // divisor, self % divisor

    def __neg__(self) -> "Size":
        return Size({product: -coefficient for product, coefficient in self._terms.items()})

    def __pos__(self) -> "Size":
        return self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size) and self._terms == other._terms:
            return True
        if not isinstance(other, Size | numbers.Integral):
            is_number = isinstance(other, numbers.Real) and conditions.is_answering()
            return bool(int(self)) if is_number else NotImplemented
        if not conditions.is_answering() or differ([self], [other]):  # type: ignore[list-item]
            return False
        gap = self - other
        gap = gap if _is_usually_positive(gap) else -gap
        return conditions.answer(_question(gap, "=="), map(repr, gap.axes), likely=False)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type["Size"], tuple[_Terms]]:
        return Size, (self._terms,)  # The hash of a text differs from process to process.

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __index__(self) -> NoReturn:
        message = f"it needs the size {self} as a plain number, but that follows a free axis"
        conditions.refuse(message, map(repr, self.axes))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Any:
        if not all(isinstance(x, Size | np.ndarray | numbers.Real | np.bool_) for x in inputs):
            return NotImplemented
        is_whole = all(isinstance(x, Size | numbers.Integral) for x in inputs)
        if conditions.array_maker() and not (is_whole and ufunc in _ON_SIZES):
            return getattr(ufunc, method)(*map(_as_array, inputs), **options)
        if ufunc in (np.maximum, np.minimum):
            ufunc = np.frompyfunc(maximum if ufunc is np.maximum else minimum, 2, 1)
        return getattr(ufunc, method)(*(np.asarray(x, object) for x in inputs), **options)

    def __repr__(self) -> str:
        text = ""
        for product, coefficient in self._terms.items():
            factors = [atom.text for atom in product]
            factors[:0] = [str(abs(coefficient))] * (abs(coefficient) != 1 or not product)
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Length: TypeAlias = int | Size
_ON_SIZES = (
    np.add,
    np.subtract,
    np.multiply,
    np.floor_divide,
    np.remainder,
    np.maximum,
    np.minimum,
)


def _as_array(x: object) -> Any:
    if not isinstance(x, Size):
        return x
    return make(x) if (make := conditions.array_maker()) else int(x)


def _rank(product: _Product) -> tuple[int, list[str]]:
    """Order products by degree, and then by their atoms, which multiplying does not upset."""
    return len(product), [atom.text for atom in reversed(product)]


def _terms_of(size: Length) -> _Terms:
    return size._terms if isinstance(size, Size) else {(): size} if size else {}


def _size_of(terms: Iterable[tuple[Iterable[_Atom], int]]) -> Length:
    totals = collections.Counter[_Product]()
    for atoms, coefficient in terms:
        totals[tuple(sorted(atoms, key=lambda atom: atom.text))] += coefficient
    kept = {product: coefficient for product, coefficient in totals.items() if coefficient}
    return Size(kept) if any(kept) else totals[()]


def _sum(a: Length, b: Length, sign: int) -> Length:
    return _size_of([*_terms_of(a).items(), *((p, sign * c) for p, c in _terms_of(b).items())])


def _product(a: Length, b: Length) -> Length:
    pairs = itertools.product(_terms_of(a).items(), _terms_of(b).items())
    return _size_of((left + right, first * second) for (left, first), (right, second) in pairs)


def _compound(kind: Literal["quotient", "positive part"], *operands: Length) -> Size:
    a, b = (f"({x})" if " " in str(x) else str(x) for x in (operands[0], operands[-1]))
    text = f"({a} // {b})" if kind == "quotient" else f"max({operands[0]}, 0)"
    return Size({(_Atom(text, kind, operands),): 1})


def _quotient(a: Length, b: Length) -> Length:
    """Return a // b, with whatever divides exactly taken out of the rounding."""
    if isinstance(b, Size):
        common = math.gcd(*b._terms.values())
        exact = _exact_quotient(a, Size({p: c // common for p, c in b._terms.items()}))
        return _compound("quotient", a, b) if exact is None else exact // common
    if b < 0:
        return -a // -b
    whole = _size_of((product, coefficient // b) for product, coefficient in _terms_of(a).items())
    if not isinstance(rest := a - whole * b, Size):
        return whole
    variable = {product: c for product, c in rest._terms.items() if product}
    common, offset = math.gcd(b, *variable.values()), rest._terms.get((), 0)
    b, offset, variable = (
        b // common,
        offset // common,
        {p: c // common for p, c in variable.items()},
    )
    ((product, coefficient), *others) = variable.items()
    if (len(product), coefficient, others, product[0].kind) == (1, 1, [], "quotient"):
        inner, divisor = product[0].operands  # Strides in a row make one quotient.
        if isinstance(divisor, int):
            return whole + (inner + offset * divisor) // (divisor * b)
    return whole + _compound("quotient", Size(variable) + offset, b)  # type: ignore[no-any-return]


def _exact_quotient(a: Length, b: Size) -> Length | None:
    """Return a / b by long division of polynomials, or None if that leaves a remainder."""
    (leading, divisor), *_ = b._terms.items()
    quotient: Length = 0
    while terms := _terms_of(a):
        (product, coefficient), *_ = terms.items()
        spare = collections.Counter(product) - collections.Counter(leading)
        if coefficient % divisor or spare.total() != len(product) - len(leading):
            return None
        term = _size_of([(spare.elements(), coefficient // divisor)])
        a, quotient = a - term * b, quotient + term
    return quotient


def maximum(a: Length, b: Length) -> Any:
    """Return the larger of two sizes, without asking which it is."""
    if lowest(gap := a - b) >= 0:
        return a
    if not isinstance(gap, Size) or lowest(-gap) >= 0:
        return b
    if _is_usually_positive(gap):
        return b + _compound("positive part", gap)
    return a + _compound("positive part", -gap)


def minimum(a: Length, b: Length) -> Any:
    """Return the smaller of two sizes, without asking which it is."""
    return a + b - maximum(a, b)


def lowest(size: Length) -> float:
    """Return a number that a size is never below, which may be minus infinity."""
    return _lowest(size) if isinstance(size, Size) else size


@functools.lru_cache(4096)
def _lowest(size: Size) -> float:
    """Take the longest atom apart, as that holds the others, until only free axes are left."""
    single = [p[0] for p in size._terms if len(p) == 1 and p[0].kind != "free"]
    single = [a for a in single if a.kind != "quotient" or isinstance(a.operands[1], int)]
    if not single:
        return sum(_lowest_term(product, c) for product, c in size._terms.items())
    atom = max(single, key=lambda atom: len(atom.text))
    coefficient, inner = size._terms[atom,], atom.operands[0]
    rest = _size_of(term for term in size._terms.items() if term[0] != (atom,))
    if atom.kind == "positive part":
        return (max if coefficient > 0 else min)(lowest(rest), lowest(rest + coefficient * inner))
    divisor = int(atom.operands[1])
    scaled = lowest(rest * divisor + coefficient * (inner - (divisor - 1) * (coefficient > 0)))
    return scaled if math.isinf(scaled) else -(-scaled // divisor)


def _lowest_term(product: _Product, coefficient: int) -> float:
    def least(atom: _Atom) -> float:
        if atom.kind == "quotient":
            return 0 if min(map(lowest, atom.operands)) >= 0 else -math.inf
        return atom.least

    lows = list(map(least, product))
    if lows and (coefficient < 0 or min(lows) < 0):
        return -math.inf
    return coefficient * math.prod(lows)


def _is_usually_positive(size: Size) -> bool:
    """Tell `size` from `-size` by a fixed rule, so that both lead to the same question or atom."""
    large = {axis: _LARGE + at for at, axis in enumerate(sorted(size.axes, key=repr))}
    try:
        return bool((evaluate(size, large) or next(iter(size._terms.values()))) > 0)
    except ZeroDivisionError:
        return next(iter(size._terms.values())) > 0


def _question(gap: Size, sign: str) -> str:
    left = _size_of(term for term in gap._terms.items() if term[1] > 0)
    return f"{left} {sign} {left - gap}"


def _is_not_negative(size: Length) -> bool:
    if lowest(size) >= 0 or lowest(-size) > 0:
        return lowest(size) >= 0
    assert isinstance(size, Size)
    is_positive = _is_usually_positive(2 * size + 1)
    question = _question(size if is_positive else -size - 1, ">=")
    return conditions.answer(question, map(repr, size.axes), likely=True) == is_positive


def differ(first: Sequence[Length], second: Sequence[Length]) -> bool:
    """Whether two shapes differ at every size of the free axes."""
    gaps = (a - b for a, b in zip(first, second, strict=False))
    return len(first) != len(second) or any(lowest(gap) > 0 or lowest(-gap) > 0 for gap in gaps)


def free_axes(sizes: Iterable[object], known: Iterable[Size] = ()) -> tuple[Size, ...]:
    """Return the free axes and unknown sizes that any of `sizes` follow, after those `known`."""
    found = (axis for size in sizes if isinstance(size, Size) for axis in size.axes)
    return tuple(dict.fromkeys([*known, *found]))


def evaluate(size: Length, axes: Mapping[Size, Any]) -> Any:
    """Calculate a size from its free axes, given as numbers, sizes, tensors or traced arrays."""
    if not isinstance(size, Size):
        return size
    if size in axes:
        return axes[size]

    def value(atom: _Atom) -> Any:
        if (alone := Size({(atom,): 1})) in axes or atom.kind == "free":
            return axes[alone]
        a, b = (evaluate(operand, axes) for operand in (*atom.operands, 0)[:2])
        if atom.kind == "quotient":
            return a // b
        return maximum(a, 0) if isinstance(a, int | Size) else np.maximum(a, 0)

    def term(product: _Product, coefficient: int) -> Any:
        factors = [*map(value, product), *[coefficient] * (coefficient != 1 or not product)]
        return functools.reduce(operator.mul, factors)

    return functools.reduce(operator.add, itertools.starmap(term, size._terms.items()))


def broadcast(*shapes: Sequence[Length]) -> tuple[Any, ...]:
    """Return the shape that NumPy would broadcast `shapes` to. Raise `ValueError` if it cannot."""
    common = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        free = [size for size in sizes if isinstance(size, Size)]
        if len(fixed := {size for size in sizes if not isinstance(size, Size) and size != 1}) > 1:
            raise ValueError(f"cannot broadcast the shapes {list(shapes)}")
        common.append(fixed.pop() if fixed else functools.reduce(maximum, free) if free else 1)
    return tuple(reversed(common))


def sliced(size: Length, cut: slice) -> tuple[Any, Any]:
    """Return the first position that a slice takes of an axis, and how many positions it takes."""
    if not any(isinstance(number, Size) for number in (size, cut.start, cut.stop)):
        positions = range(size)[cut]
        return positions.start, len(positions)
    step = 1 if cut.step is None else operator.index(cut.step)
    if cut.start is cut.stop is None and step == 1:
        return 0, size
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Length | None, default: Length) -> Any:
        if bound is None:
            return default
        if not isinstance(bound, Size) and abs(bound := int(bound)) >= 2**31 - 1:
            return high if bound > 0 else low  # Exporters write the ends so.
        is_negative = maximum(-bound, 0) - maximum(-bound - 1, 0)
        return minimum(maximum(bound + is_negative * size, low), high)

    first = clamped(cut.start, low if step > 0 else high)
    distance = clamped(cut.stop, high if step > 0 else low) - first
    return first, maximum(-(-distance // step), 0)
