"""Complex values, each a pair of real ones, so that no backend or file needs a complex type."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapeloom.extend import Symbolic


class Complex(Symbolic["Complex"], NDArrayOperatorsMixin):
    """`real + 1j * imag`, where the two are tracers, or tensors, of one shape.

    Attributes:
        is_imaginary: Whether `real` is known to be zero, which a tensor cannot show.
    """

    real: Any = None
    imag: Any = None

    def __init__(self, real: Any, imag: Any, *, is_imaginary: bool = False) -> None:
        self.real, self.imag, self.is_imaginary = real, imag, is_imaginary

    @property
    def shape(self) -> Any:
        """That of each part."""
        return self.imag.shape

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self._apply("size", self)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that an array of these values would have."""
        return np.result_type(self.imag.dtype or np.float32, np.complex64)

    def _apply(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        if not isinstance(self.imag, NDArrayOperatorsMixin) and options.get("out") is self:
            del options["out"]  # Tensors never change, so `z += w` gives a new one.
        return self.imag._apply(name, *arguments, **options)

    def __getitem__(self, key: object) -> "Complex":
        return Complex(self.real[key], self.imag[key])

    def __setitem__(self, key: object, value: Any) -> None:
        # Copies, since `value` may be a view of the part that is changed first.
        self.real[key], self.imag[key] = +np.real(value), +np.imag(value)
        self.is_imaginary = False

    def __iter__(self) -> Iterator["Complex"]:
        return map(Complex, self.real, self.imag)

    def __len__(self) -> int:
        return len(self.imag)

    def __bool__(self) -> bool:
        return bool(self.real) or bool(self.imag)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("expected real numbers, but got complex ones. Take .real, .imag or abs()")

    def __repr__(self) -> str:
        return f"Complex({self.shape})"


def is_complex(value: object) -> bool:
    """Whether an argument is, or holds, complex numbers or the name of their dtype."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "c"
    return isinstance(value, Complex | complex) or is_complex_dtype(value)


def is_complex_dtype(value: object) -> bool:
    """Whether an argument names a complex dtype."""
    if isinstance(value, str):
        return value in ("complex", "complex64", "complex128")
    scalar = value.type if isinstance(value, np.dtype) else value
    return isinstance(scalar, type) and issubclass(scalar, complex | np.complexfloating)
