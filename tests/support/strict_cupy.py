"""A stand-in for CuPy that computes with NumPy, but is at least as strict as CuPy is.

Its arrays do not mix with NumPy's, it has only functions and arguments that CuPy has, and it
notes every transfer between host and device. Out-of-range indices, which CuPy wraps, are errors.
It has two devices, and refuses to compute on an array while the other one is current. A stream that
is capturing records work without doing it, and refuses transfers and cuBLAS.
"""

import contextlib
import functools
import importlib.machinery
import operator
import threading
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
REDUCTIONS = dict.fromkeys(["all", "any", "argmax", "argmin", "max"], _REDUCING)
REDUCTIONS["min"] = "axis keepdims"  # Over all axes, CuPy 14.2 takes its `out` for a dtype.
REDUCTIONS |= dict.fromkeys(["mean", "prod", "sum"], f"{_REDUCING} dtype")
METHODS = REDUCTIONS | {
    "astype": "dtype order copy",
    "clip": "min max out",
    "copy": "order",
    "cumprod": "axis dtype out",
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
    "argsort": "axis",
    "ascontiguousarray": "dtype",
    "broadcast_to": "",
    "clip": "out",
    "concatenate": "axis out",
    "copyto": "casting where",
    "cumprod": "axis dtype out",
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
    "searchsorted": "side",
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


class CompileException(Exception):  # noqa: N818
    """What CuPy raises when it cannot build a kernel, as when CUDA's headers are missing."""


class _Current(threading.local):
    device = 0
    capture = None


_current = _Current()


@contextlib.contextmanager
def _device(number):
    before, _current.device = _current.device, number
    try:
        yield
    finally:
        _current.device = before


class Graph:
    launches = 0

    def __init__(self):
        self.kernels, self.overwritten = [], []

    def launch(self):
        Graph.launches += 1
        for kernel, result in self.kernels:
            fresh = kernel()
            if isinstance(result, np.ndarray) and not np.may_share_memory(result, fresh):
                result[...] = fresh


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking):
        super().__init__()

    def begin_capture(self):
        _current.capture = Graph()

    def end_capture(self):
        graph, _current.capture = _current.capture, None
        if graph is None:
            raise RuntimeError("cudaErrorIllegalState")
        while graph.overwritten:
            np.copyto(*graph.overwritten.pop())
        return graph


def _launch(function, *arguments, **options):
    """Compute. In a capture that is only to learn the result's shape, and is undone at its end."""
    graph, kernel = _current.capture, functools.partial(function, *arguments, **options)
    if graph is not None:
        if function in (np.matmul, np.dot, np.einsum) or "matmul" in function.__name__:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        given = [*arguments, *options.values(), getattr(function, "__self__", None)]
        arrays = [each for each in given if isinstance(each, np.ndarray) and each.flags.writeable]
        graph.overwritten += [(array, array.copy()) for array in arrays]
    result = kernel()
    result = np.asarray(result) if isinstance(result, np.generic) else result
    if graph is not None:
        graph.kernels.append((kernel, result))
    return result


def _transfer(way, size):
    if _current.capture is not None:
        raise RuntimeError("the current stream is capturing, so transfers are disallowed")
    transfers.append((way, size))


def _require_current(array):
    if array._device != _current.device:
        raise ValueError(f"The array is on device {array._device}, which is not the current one.")


def _index(index):
    """CuPy wraps negative indices in their own dtype, which an axis may be too long for."""
    index = _unwrap(index)
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, np.ndarray) and part.dtype.kind == "i" and part.itemsize < 4:
            raise TypeError(f"CuPy may overflow when it wraps indices of {part.dtype}.")
    return index


def _unwrap(value):
    if isinstance(value, ndarray):
        _require_current(value)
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
        named = {name: _unwrap(value) for name, value in options.items()}
        result = _launch(function, *map(unwrap, arguments), **named)
        return _wrap(result) if options.get("out") is None else options["out"]

    return call


class ndarray:  # noqa: N801
    __array_ufunc__ = __hash__ = None

    def __init__(self, data, device=None):
        self._data, self._device = data, _current.device if device is None else device

    def _view(self, data):
        """A view needs no device. Anything else is computed."""
        if data.size and not np.may_share_memory(data, self._data):
            _require_current(self)
        return ndarray(data, self._device)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides"):
            return getattr(self._data, name)
        if name == "T":
            return self._view(self._data.T)
        if name == "flags":
            flags = self._data.flags
            return types.SimpleNamespace(
                c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
            )
        if name not in METHODS:
            raise AttributeError(f"CuPy's arrays are not known to have {name!r}.")
        method = _on_device(getattr(self._data, name), METHODS[name])
        if name in ("ravel", "reshape", "squeeze", "swapaxes", "transpose", "view"):
            return lambda *arguments, **options: self._view(method(*arguments, **options)._data)
        _require_current(self)
        return method

    def __array__(self, *_, **__):
        raise TypeError("A device array was implicitly converted to a host array.")

    def __array_function__(self, function, *_):
        raise TypeError(f"NumPy's {function.__name__} was given a device array.")

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        index = _index(index if isinstance(index, tuple) else (index,))
        if any(isinstance(part, np.ndarray) and part.dtype == bool for part in index):
            _transfer("out", 1)  # The count that decides the result's shape.
        if np.isscalar(self._data[index]):
            index = (*index, ...)
        return self._view(_launch(operator.getitem, self._data, index))

    def __setitem__(self, index, value):
        if np.ndim(value := _operand(value)) > self[index].ndim:
            raise ValueError("CuPy does not drop leading axes of size 1 in an assignment.")
        _launch(operator.setitem, _unwrap(self), _index(index), value)

    def get(self):
        _transfer("out", self.size)
        return self._data.copy()

    def set(self, host):
        alike = type(host) is np.ndarray and (host.shape, host.dtype) == (self.shape, self.dtype)
        if not alike or not self.flags.c_contiguous:
            raise TypeError("set needs a contiguous target and a host array that is just like it.")
        _transfer("in", self.size)
        _unwrap(self)[...] = host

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
        _launch(getattr(operator, name), _unwrap(self), _operand(other))
        return self

    return method


for _name in [*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_OPERATORS]:
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__"), "", _operand))
for _name in _OPERATORS:
    setattr(ndarray, f"__i{_name}__", _in_place(f"i{_name}"))


def _array(value, dtype=None):
    if isinstance(value, ndarray):
        return ndarray(np.array(_unwrap(value), dtype))
    _transfer("in", np.size(value))
    return ndarray(np.array(value, dtype))


def _asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return ndarray(np.asarray(value._data, dtype))
    return _array(value, dtype)


def _scatter(function, major):
    dtypes = ["float32", "float64", "int32", "uint32", "uint64", *["int64"] * (major >= 14)]

    def at(target, index, values):
        if target.dtype.name not in dtypes:
            raise TypeError(f"CuPy has no atomic {function.__name__} for {target.dtype}.")
        _launch(function.at, _unwrap(target), _index(index), _unwrap(values))

    return at


def _floor_of_quotient(a, b, out=None):
    is_float = np.result_type(a, b).kind == "f"
    return np.floor(a / b, out=out) if is_float else np.floor_divide(a, b, out=out)


def _default_rng(seed):
    generator = np.random.default_rng(seed)

    def sized(draw):
        """Without a size, some of CuPy's methods fill all of `out` with one value."""
        return lambda size, **options: _on_device(draw, "dtype out")(size, **options)

    return types.SimpleNamespace(
        random=sized(generator.random), standard_normal=sized(generator.standard_normal)
    )


def module(major=14):
    """Return a module to put in the place of that version of `cupy`."""
    space = types.SimpleNamespace
    cupy = types.ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    for name in UFUNCS:
        setattr(cupy, name, _on_device(getattr(np, name), "out dtype casting", _operand))
    cupy.floor_divide = _on_device(_floor_of_quotient, "out", _operand)
    for name, keywords in FUNCTIONS.items():
        setattr(cupy, name, _on_device(getattr(np, name), keywords))
    cupy.ndarray, cupy.array, cupy.asarray = ndarray, _array, _asarray
    cupy.__version__ = f"{major}.0.0"
    for name in ("add", "maximum", "minimum"):  # There is no `multiply.at`.
        getattr(cupy, name).at = _scatter(getattr(np, name), major)
    cupy.asnumpy = lambda array: array.get() if isinstance(array, ndarray) else np.asarray(array)
    as_strided = _on_device(np.lib.stride_tricks.as_strided, "shape strides")
    windows = _on_device(np.lib.stride_tricks.sliding_window_view, "axis")
    cupy.lib = space(stride_tricks=space(as_strided=as_strided, sliding_window_view=windows))
    cupy.random = space(default_rng=_default_rng)
    runtime = space(
        getDevice=lambda: _current.device,
        getDeviceProperties=lambda number: {"name": b"strict stand-in %d" % number},
    )
    cupy.cuda = space(
        runtime=runtime,
        Device=_device,
        Stream=Stream,
        MemoryPool=object,
        using_allocator=contextlib.nullcontext,
        compiler=space(CompileException=CompileException),
    )
    return cupy
