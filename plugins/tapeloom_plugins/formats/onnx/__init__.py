"""ONNX files: import as ordinary models, export, and writing trained weights back."""

from collections.abc import Mapping

import tapeloom as tl
from tapeloom.extend import hookspec

# Each importing function, and the operators that it converts.
_OPERATORS = {
    "plain:one_layer": (
        "Abs Add And Ceil Cos Div Equal Erf Exp Expm1 Floor GlobalAveragePool Greater "
        "GreaterOrEqual IsNaN Less LessOrEqual Log Log1p Mul Neg Not Or Reciprocal Sin Sqrt Sub "
        "Where"
    ),
    "plain:activation": "Elu Gelu HardSigmoid HardSwish LeakyRelu Relu Sigmoid Softplus Tanh",
    "plain:chained": "Max Min Sum",
    "plain:cast": "Cast CastLike",
    "plain:clip": "Clip",
    "plain:dropout": "Dropout",
    "plain:modulo": "Mod",
    "plain:power": "Pow",
    "functions:named": "Acos Acosh Asin Asinh Atan Atanh Cosh Round Sign Sinh Tan",
    "functions:mean": "Mean",
    "functions:quantization": "DequantizeLinear QuantizeLinear",
    "functions:formula": (
        "Celu GeGLU IsInf Mish Selu Shrink Softsign SwiGLU Swish ThresholdedRelu Xor"
    ),
    "reductions:reduction": "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "reductions:summed": "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare",
    "reductions:arg_extreme": "ArgMax ArgMin",
    "reductions:running_sum": "CumSum",
    "reductions:hard_max": "Hardmax",
    "reductions:top_k": "TopK",
    "indexing:gather_elements": "GatherElements",
    "indexing:gather_nd": "GatherND",
    "indexing:scatter": "Scatter ScatterElements ScatterND",
    "indexing:one_hot": "OneHot",
    "indexing:triangle": "Trilu",
    "indexing:eye": "EyeLike",
    "indexing:reverse_sequence": "ReverseSequence",
    "resizing:resize": "Resize Upsample",
    "resizing:blocks": "DepthToSpace SpaceToDepth",
    "attention:attention": "Attention",
    "attention:rotary_embedding": "RotaryEmbedding",
    "spectra:fourier": "DFT",
    "spectra:short_time_fourier": "STFT",
    "sampling:random": (
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
    ),
    "machine_learning:scaler": "ai.onnx.ml.Scaler",
    "machine_learning:normalizer": "ai.onnx.ml.Normalizer",
    "machine_learning:binarizer": "ai.onnx.ml.Binarizer",
    "machine_learning:imputer": "ai.onnx.ml.Imputer",
    "machine_learning:feature_extractor": "ai.onnx.ml.ArrayFeatureExtractor",
    "machine_learning:one_hot_encoder": "ai.onnx.ml.OneHotEncoder",
    "machine_learning:label_encoder": "ai.onnx.ml.LabelEncoder",
    "machine_learning:zip_map": "ai.onnx.ml.ZipMap",
    "shapes:rearrangement": "Concat Gather Identity Shape Transpose",
    "shapes:with_sizes": "Expand Reshape Squeeze Unsqueeze",
    "shapes:filled": "ConstantOfShape",
    "shapes:flatten": "Flatten",
    "shapes:number_range": "Range",
    "shapes:pad": "Pad",
    "shapes:size": "Size",
    "shapes:tiled": "Tile",
    "shapes:sliced": "Slice",
    "shapes:split": "Split",
    "products:gemm": "Gemm",
    "products:matmul": "MatMul",
    "products:einsum": "Einsum",
    "products:prelu": "PRelu",
    "windows:convolution": "Conv ConvTranspose",
    "windows:pool": "AveragePool MaxPool",
    "windows:norm_pool": "LpPool",
    "windows:global_pool": "GlobalLpPool GlobalMaxPool",
    "normalization:batch_norm": "BatchNormalization",
    "normalization:layer_norm": "LayerNormalization RMSNormalization",
    "normalization:group_norm": "GroupNormalization",
    "normalization:instance_norm": "InstanceNormalization",
    "normalization:standardised": "MeanVarianceNormalization",
    "normalization:unit_norm": "LpNormalization",
    "normalization:local_response": "LRN",
    "normalization:softmax": "LogSoftmax Softmax",
    "recurrent:recurrent": "GRU LSTM RNN",
    "branches:branch": "If",
    "loops:loop": "Loop",
    "loops:scan": "Scan",
    "lists:empty": "SequenceEmpty",
    "lists:construct": "SequenceConstruct",
    "lists:append": "SequenceInsert",
    "lists:entry": "SequenceAt",
    "lists:length": "SequenceLength",
    "lists:from_tensor": "SplitToSequence",
    "lists:to_tensor": "ConcatFromSequence",
}
# Each exporting function, and the layers and activations that it writes. The others are traced.
_EXPORTERS = {
    "layers:one_operator": (
        "ELU GlobalAveragePool HardSigmoid HardSwish LeakyReLU LogSoftmax PReLU ReLU Reciprocal "
        "Shape Sigmoid Softmax Softplus Tanh"
    ),
    "layers:activation": "Activation",
    "layers:batch_norm": "BatchNorm",
    "layers:clip": "Clip ClippedReLU",
    "layers:dense": "Dense",
    "layers:embedding": "Embedding",
    "layers:gelu": "GELU",
    "layers:layer_norm": "LayerNorm",
    "layers:noise": "Noise",
    "arithmetic:named": (
        "Abs And Ceil Cos Divide Equal Erf Exp Expm1 Floor Greater GreaterOrEqual Less LessOrEqual "
        "Log Log1p Maximum Minimum Multiply Negate Not Or Power Remainder Sin Sqrt Subtract"
    ),
    "arithmetic:arg_max": "ArgMax",
    "arithmetic:arg_sort": "ArgSort",
    "arithmetic:product": "MatMul",
    "arithmetic:reduction": "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "arithmetic:running_sum": "CumSum",
    "arithmetic:total": "Add",
    "arithmetic:where": "Where",
    "cells:recurrent": "GRU LSTM RNN",
    "images:convolution": "Conv Conv1d Conv2d",
    "images:transposed_convolution": "ConvTranspose ConvTranspose1d ConvTranspose2d",
    "images:pool": "AveragePool AveragePool1d AveragePool2d MaxPool MaxPool1d MaxPool2d",
    "shapes:short": (
        "Cast Concatenate Constant Expand Gather IsNaN Range Reshape ScatterND Transpose"
    ),
    "shapes:flatten": "Flatten",
    "shapes:pad": "Pad",
    "shapes:sliced": "Slice",
    "shapes:split": "Split",
    "shapes:with_axes": "Squeeze Unsqueeze",
}


class Hooks:
    """The hooks through which other plugins teach this one."""

    @hookspec
    def tapeloom_onnx_operators(self) -> Mapping[str, object] | None:
        """Functions that turn an `Operator` into layers, by `"Type"` or `"domain.Type"`."""

    @hookspec
    def tapeloom_onnx_exporters(self) -> Mapping[str, object] | None:
        """Functions that write a layer or an activation as ONNX nodes, by its registered name."""


TAPELOOM_HOOKSPECS = Hooks


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {"Onnx": tl.Lazy(f"{__name__}.serializer:Onnx")}


def _by_name(package: str, table: Mapping[str, str]) -> dict[str, tl.Lazy]:
    """Return a table's functions, which are imported on first use, as onnx then is."""
    pairs = ((name, function) for function, names in table.items() for name in names.split())
    return {name: tl.Lazy(f"{__name__}.{package}.{function}") for name, function in pairs}


@tl.hookimpl
def tapeloom_onnx_operators() -> dict[str, tl.Lazy]:
    return _by_name("importing.operators", _OPERATORS)


@tl.hookimpl
def tapeloom_onnx_exporters() -> dict[str, tl.Lazy]:
    return _by_name("exporting", _EXPORTERS)
