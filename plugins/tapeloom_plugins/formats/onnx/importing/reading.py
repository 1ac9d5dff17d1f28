"""Reading an ONNX file and its tensors, without leaving the file's folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import tapeloom as tl
from tapeloom_plugins.formats.onnx.protos import graphs_in

_SUPPORTED = "FLOAT DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
_WIDENED = ("FLOAT16", "BFLOAT16")  # float32 holds each of their values exactly.


def read_proto(path: Path) -> onnx.ModelProto:
    """Return the model with its external data loaded and its functions inlined."""
    proto = read_file(path)
    try:
        return onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise tl.FileError(f"{path} has functions that cannot be expanded: {error}") from error


def read_file(path: Path) -> onnx.ModelProto:
    """Return the model as the file has it, but with its external data inside."""
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise tl.FileError(f"{path} is not an ONNX file, or is damaged: {error}.") from error
    if not proto.graph.output or not proto.opset_import:
        raise tl.FileError(f"{path} is not a whole ONNX model: it has no outputs or no opset.")
    if not _is_text(proto):
        raise tl.FileError(f"{path} is damaged: it has names that are not valid text.")
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, path)
    return proto


def _is_text(message: Any) -> bool:
    """Whether all strings are UTF-8. Protobuf hands over any other as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            value = getattr(message, field.name)
            if hasattr(value, "append"):
                items = value
            else:
                items = [value] if message.HasField(field.name) else []
            check = _is_text if field.message_type else lambda item: isinstance(item, str)
            if not all(map(check, items)):
                return False
    return True


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for owner in (inner for outer in (proto.graph, *proto.functions) for inner in graphs_in(outer)):
        yield from getattr(owner, "initializer", ())
        for node in owner.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _load_external(tensor: onnx.TensorProto, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"{path} keeps the tensor {tensor.name!r} in {location!r}"
    try:
        source = (path.parent / location).resolve()
        if Path(location).is_absolute() or not source.is_relative_to(path.parent.resolve()):
            raise tl.FileError(
                f"{where}, outside the model's folder. External data is only read from inside it."
            )
        if not source.is_file():
            raise tl.FileError(f"{where}, which is missing. Copy it along with the model.")
        offset, size = int(entries.get("offset", 0)), source.stat().st_size
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise tl.FileError(f"{where}, which is cut short. Copy it again.")
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except OSError as error:
        raise tl.FileError(f"{where}, which cannot be read: {error.strerror or error}.") from error
    except (ValueError, RuntimeError) as error:  # The latter is a loop of links.
        raise tl.FileError(f"{where}, but the reference is damaged: {error}.") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def element_type(code: int) -> np.dtype[np.generic]:
    """Return the dtype in which layers compute with one of ONNX's types, if they can."""
    types = onnx.TensorProto.DataType
    name = types.Name(code) if code in types.values() else str(code)
    if name in _WIDENED:
        return np.dtype("float32")
    if name not in _SUPPORTED:
        raise tl.UsageError(f"has the unsupported type {name}.")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def to_array(tensor: onnx.TensorProto) -> tl.Array:
    """Return a tensor's contents."""
    dtype = element_type(tensor.data_type)
    try:
        return onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except ValueError as error:
        raise tl.UsageError(f"has damaged contents: {error}.") from error


def declared_type(
    info: onnx.ValueInfoProto,
) -> tuple[np.dtype[np.generic], tuple[int | str | None, ...] | None]:
    """Return a value's dtype and, if known, its sizes, with names or None for free axes."""
    if not info.type.HasField("tensor_type"):
        raise tl.UsageError("is not a tensor. Sequences, maps and optionals are unsupported.")
    declared = info.type.tensor_type
    sizes = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else (axis.dim_param if axis.dim_param not in ("", "?") else None)
        for axis in declared.shape.dim
    )
    return element_type(declared.elem_type), sizes if declared.HasField("shape") else None
