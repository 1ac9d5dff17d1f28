"""ONNX files: import as ordinary models, export, and writing trained weights back."""

from collections.abc import Mapping
from typing import Any

import tapeloom as tl
from tapeloom.extend import hookspec

# Each importing function, and the operators that it converts.
_OPERATORS = {
    "plain:one_layer": (
        "Abs Add And Ceil Cos Div Equal Erf Exp Floor GlobalAveragePool Greater GreaterOrEqual "
        "IsNaN Less LessOrEqual Log Mul Neg Not Or Reciprocal Sin Sqrt Sub Where"
    ),
    "plain:activation": "Elu Gelu HardSigmoid HardSwish LeakyRelu Relu Sigmoid Softplus Tanh",
    "plain:chained": "Max Min Sum",
    "plain:reduction": "ReduceMax ReduceMean ReduceMin ReduceSum",
    "plain:arg_max": "ArgMax",
    "plain:running_sum": "CumSum",
    "plain:cast": "Cast CastLike",
    "plain:clip": "Clip",
    "plain:dropout": "Dropout",
    "plain:modulo": "Mod",
    "plain:power": "Pow",
    "shapes:rearrangement": "Concat Gather Identity Shape Transpose",
    "shapes:with_sizes": "Expand Reshape Squeeze Unsqueeze",
    "shapes:filled": "ConstantOfShape",
    "shapes:flatten": "Flatten",
    "shapes:number_range": "Range",
    "shapes:pad": "Pad",
    "shapes:scatter": "ScatterND",
    "shapes:tiled": "Tile",
    "shapes:sliced": "Slice",
    "shapes:split": "Split",
    "products:gemm": "Gemm",
    "products:matmul": "MatMul",
    "products:prelu": "PRelu",
    "windows:convolution": "Conv ConvTranspose",
    "windows:pool": "AveragePool MaxPool",
    "normalization:batch_norm": "BatchNormalization",
    "normalization:layer_norm": "LayerNormalization",
    "normalization:softmax": "LogSoftmax Softmax",
    "recurrent:recurrent": "GRU LSTM RNN",
}
# The names in each exporting module's `EXPORTERS`. Listing them here spares importing onnx.
_EXPORTERS = {
    "activations": (
        "ClippedReLU ELU GELU HardSigmoid HardSwish Identity LeakyReLU ReLU RectifiedLog "
        "RectifiedSqrt RectifiedTanh SiLU Sigmoid Softplus Tanh"
    ),
    "arithmetic": (
        "Abs Add And ArgMax Cast Ceil Clip Cos Divide Equal Erf Exp Floor Greater GreaterOrEqual "
        "IsNaN Less LessOrEqual Log MatMul Maximum Minimum Multiply Negate Not Or PReLU Power "
        "Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Remainder Sin Sqrt Subtract "
        "SumOfSquares Where CumSum Expm1 Log1p"
    ),
    "cells": ("GRU LSTM RNN RecurCell RecurClockwork"),
    "images": (
        "AveragePool AveragePool1d AveragePool2d Conv Conv1d Conv2d ConvTranspose ConvTranspose1d "
        "ConvTranspose2d GlobalAveragePool MaxPool MaxPool1d MaxPool2d"
    ),
    "layers": ("Activation BatchNorm Dense Dropout Embedding LayerNorm LogSoftmax Softmax"),
    "shapes": (
        "Concatenate Constant Expand Flatten Gather Pad Range RepeatRows Reshape ScatterND Shape "
        "Slice Split Squeeze Transpose Unsqueeze"
    ),
}


class Hooks:
    """The hooks through which other plugins teach this one."""

    @hookspec
    def tapeloom_onnx_operators(self) -> Mapping[str, Any] | None:
        """Functions that turn an `Operator` into layers, by `"Type"` or `"domain.Type"`."""

    @hookspec
    def tapeloom_onnx_exporters(self) -> Mapping[str, Any] | None:
        """Functions that write a layer or an activation as ONNX nodes, by its registered name."""


TAPELOOM_HOOKSPECS = Hooks


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {"Onnx": tl.Lazy(f"{__name__}.serializer:Onnx")}


@tl.hookimpl
def tapeloom_onnx_operators() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.importing.operators.{function}")
        for function, names in _OPERATORS.items()
        for name in names.split()
    }


@tl.hookimpl
def tapeloom_onnx_exporters() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.exporting.{module}:EXPORTERS.{name}")
        for module, names in _EXPORTERS.items()
        for name in names.split()
    }
