"""A stand-in for CuPy that computes with NumPy, but is at least as strict as CuPy is.

Its arrays do not mix with NumPy's, it has only functions and arguments that CuPy has, and it
notes every transfer between host and device. Out-of-range indices, which CuPy wraps, are errors.
"""

import importlib.machinery
import operator
import types

import numpy as np

UFUNCS = """
    abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil copysign cos cosh divide equal exp exp2 expm1 floor floor_divide fmax fmin fmod
    greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal
    positive power reciprocal remainder rint sign signbit sin sinh sqrt square subtract tan tanh
    trunc
""".split()  # noqa: SIM905
_REDUCING = "axis out keepdims"
# The keywords that each takes.
REDUCTIONS = dict.fromkeys(["all", "any", "argmax", "argmin", "max", "min"], _REDUCING)
REDUCTIONS |= dict.fromkeys(["mean", "prod", "sum"], f"{_REDUCING} dtype")
METHODS = REDUCTIONS | {
    "astype": "dtype order copy",
    "clip": "min max out",
    "copy": "order",
    "cumsum": "axis dtype out",
    "dot": "out",
    "fill": "",
    "ravel": "order",
    "repeat": "axis",
    "reshape": "order",
    "squeeze": "axis",
    "swapaxes": "",
    "take": "axis out",
    "transpose": "",
    "view": "dtype",
}
FUNCTIONS = REDUCTIONS | {
    "arange": "dtype",
    "ascontiguousarray": "dtype",
    "broadcast_to": "",
    "clip": "out",
    "concatenate": "axis out",
    "copyto": "casting where",
    "cumsum": "axis dtype out",
    "dot": "out",
    "einsum": "dtype optimize",
    "empty": "dtype",
    "empty_like": "dtype",
    "expand_dims": "axis",
    "flip": "axis",
    "full": "dtype",
    "full_like": "dtype",
    "matmul": "out",
    "moveaxis": "",
    "ones": "dtype",
    "ones_like": "dtype",
    "stack": "axis out",
    "take": "axis out",
    "take_along_axis": "axis",
    "vdot": "",
    "where": "",
    "zeros": "dtype",
    "zeros_like": "dtype",
}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_OTHER_OPERATORS = "eq ne lt le gt ge neg pos abs invert".split()  # noqa: SIM905

transfers = []
"""("in" or "out", elements) for each copy to or from the device."""


def _unwrap(value):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was used in a computation on the device.")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value


def _operand(value):
    if isinstance(value, tuple | list):
        raise TypeError("A host sequence was used in a computation on the device.")
    return _unwrap(value)


def _wrap(result):
    """Even a full reduction gives a device array, and not a number."""
    return ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def _on_device(function, keywords, unwrap=_unwrap):
    def call(*arguments, **options):
        if unknown := options.keys() - keywords.split():
            raise TypeError(f"CuPy's {function.__name__} is not known to take {unknown}.")
        result = function(*map(unwrap, arguments), **{k: _unwrap(v) for k, v in options.items()})
        return _wrap(result) if options.get("out") is None else options["out"]

    return call


class ndarray:  # noqa: N801
    __array_ufunc__ = __hash__ = None

    def __init__(self, data):
        self._data = data

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "T"):
            return _wrap(getattr(self._data, name))
        if name == "flags":
            flags = self._data.flags
            return types.SimpleNamespace(
                c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
            )
        if name not in METHODS:
            raise AttributeError(f"CuPy's arrays are not known to have {name!r}.")
        return _on_device(getattr(self._data, name), METHODS[name])

    def __array__(self, *_, **__):
        raise TypeError("A device array was implicitly converted to a host array.")

    def __array_function__(self, function, *_):
        raise TypeError(f"NumPy's {function.__name__} was given a device array.")

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        index = _unwrap(index if isinstance(index, tuple) else (index,))
        if any(isinstance(part, np.ndarray) and part.dtype == bool for part in index):
            transfers.append(("out", 1))  # The count that decides the result's shape.
        result = self._data[index]
        return ndarray(self._data[(*index, ...)] if np.isscalar(result) else result)

    def __setitem__(self, index, value):
        if np.ndim(value := _operand(value)) > self[index].ndim:
            raise ValueError("CuPy does not drop leading axes of size 1 in an assignment.")
        self._data[_unwrap(index)] = value

    def get(self):
        transfers.append(("out", self.size))
        return self._data.copy()

    def set(self, host):
        alike = type(host) is np.ndarray and (host.shape, host.dtype) == (self.shape, self.dtype)
        if not alike or not self.flags.c_contiguous:
            raise TypeError("set needs a contiguous target and a host array that is just like it.")
        transfers.append(("in", self.size))
        self._data[...] = host

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.item())

    def __float__(self):
        return float(self.item())

    def __int__(self):
        return int(self.item())


def _in_place(name):
    def method(self, other):
        getattr(operator, name)(self._data, _operand(other))
        return self

    return method


for _name in [*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_OPERATORS]:
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__"), "", _operand))
for _name in _OPERATORS:
    setattr(ndarray, f"__i{_name}__", _in_place(f"i{_name}"))


def _array(value, dtype=None):
    if isinstance(value, ndarray):
        return ndarray(np.array(value._data, dtype))
    transfers.append(("in", np.size(value)))
    return ndarray(np.array(value, dtype))


def _asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return ndarray(np.asarray(value._data, dtype))
    return _array(value, dtype)


def _add_at(target, index, values):
    if target.dtype.name not in ("float32", "float64", "int32", "uint32", "uint64"):
        raise TypeError(f"CuPy has no atomic addition for {target.dtype}.")
    np.add.at(*_unwrap((target, index, values)))


def _default_rng(seed):
    generator = np.random.default_rng(seed)

    def sized(draw):
        """Without a size, some of CuPy's methods fill all of `out` with one value."""
        return lambda size, **options: _on_device(draw, "dtype out")(size, **options)

    return types.SimpleNamespace(
        random=sized(generator.random), standard_normal=sized(generator.standard_normal)
    )


def module():
    """Return a module to put in the place of `cupy`."""
    space = types.SimpleNamespace
    cupy = types.ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    for name in UFUNCS:
        setattr(cupy, name, _on_device(getattr(np, name), "out dtype casting", _operand))
    for name, keywords in FUNCTIONS.items():
        setattr(cupy, name, _on_device(getattr(np, name), keywords))
    cupy.ndarray, cupy.array, cupy.asarray, cupy.add.at = ndarray, _array, _asarray, _add_at
    cupy.asnumpy = lambda array: array.get() if isinstance(array, ndarray) else np.asarray(array)
    as_strided = _on_device(np.lib.stride_tricks.as_strided, "shape strides")
    cupy.lib = space(stride_tricks=space(as_strided=as_strided))
    cupy.random = space(default_rng=_default_rng)
    cupy.cuda = space(runtime=space(getDeviceProperties=lambda _: {"name": b"strict stand-in"}))
    return cupy
