import itertools

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, forward_only, normal
from support.onnx_exports import assert_exports, export_model, onnx, session
from tapeloom.extend import registry

L = tl.layers


def built_in(kind):
    return [entry.name for entry in registry.entries(kind, third_party=False)]


def test_every_built_in_has_an_exporter_and_a_case():
    traced = {"CRFScores", "GaussianSample", "GroupNorm", "MultiHeadAttention", "RMSNorm"}
    traced |= {"Elementwise", "CumProd", "CumMax", "Windows", "RecurCell", "RecurClockwork", "Scan"}
    traced |= {"Dropout", "Identity", "RepeatRows", "SumOfSquares"}
    traced |= {"RectifiedLog", "RectifiedSqrt", "RectifiedTanh", "SiLU"}
    # The tests of importing export these, and those of LogMel its parts.
    imported = {"If", "Loop", "LoopCounter", "Noise", "LogMel"}
    assert set(built_in("layers") + built_in("activations")) == {
        *built_in("onnx_exporters"),
        *traced,
        *imported,
    }
    models = tl.Model(*several_inputs()), tl.Model(*forward_only_layers())
    wired = [node.layer for model in models for node in model.graph.nodes]
    cases = {
        type(layer) for layer in (*SEQUENCE_LAYERS, *IMAGE_LAYERS, *SIGNAL_LAYERS, *CELLS, *wired)
    }
    assert {name for name in built_in("layers") if getattr(L, name) not in cases} == imported


def forward_only_layers():
    x = tl.Input("x", ("batch", "time", 6))
    single = L.CRFScores(), L.GroupNorm(2, axis=2), L.MultiHeadAttention(2), L.RMSNorm()
    single += L.CumProd(1), L.CumMax(1), L.Windows(3, 2)
    others = L.GaussianSample()(x, -x), L.Elementwise("sinh")(x)
    scanned = tl.scan(lambda state, now: (state / 2 + now, state), np.ones(6), x)[1]
    return x, [*(layer(x) for layer in single), *others, scanned]


def test_built_ins_that_are_exported_by_tracing():
    assert_exports(*forward_only_layers(), normal(3, 5, 6), normal(1, 9, 6))


def test_activations():
    x = tl.Input("x", ("batch", 40))
    functions = [*built_in("activations"), tl.activations.GELU(approximate=True)]
    outputs = {str(function): L.Activation(function)(x) for function in functions}
    assert_exports(x, outputs, 12 * normal(3, 40), normal(1, 40))


SEQUENCE_LAYERS = [
    L.ArgSort(axis=1),
    L.ReduceProd(axes=2),
    L.Dense(3, "gelu"),
    L.Dense(3, bias=False),
    L.Dropout(),
    L.Identity(),
    L.Activation("relu"),
    *(L.Flatten(axis) for axis in (0, 1, -1, 3)),
    L.BatchNorm(axis=-1),
    L.BatchNorm(axis=2, affine=False),
    L.LayerNorm(),
    L.LayerNorm(bias=False),
    L.LayerNorm(axes=(1, 2), affine=False),
    L.Softmax(1),
    L.LogSoftmax(),
    *(getattr(L, name)() for name in ["Abs", "Negate", "Reciprocal", "Exp", "Sin", "Cos", "Erf"]),
    *(getattr(L, name)() for name in ["Sqrt", "Log", "Floor", "Ceil", "IsNaN", "Not", "ReduceSum"]),
    *(L.Expm1(), L.Log1p(), L.CumSum(1)),
    L.Cast("int32"),
    L.Clip(-0.5),
    L.Clip(maximum=0.5),
    L.PReLU((4,)),
    L.ReduceMean((0, -1), keepdims=True),
    L.ReduceSum(()),
    L.ReduceMax(1),
    L.ReduceMin(-1),
    L.ArgMax(1),
    L.CumSum(1),
    L.Expm1(),
    L.Log1p(),
    L.Shape(1),
    L.Shape(0, -1),
    L.Reshape((0, -1, 2)),
    L.Unsqueeze((0, -1)),
    L.Squeeze(()),
    L.Transpose(),
    L.Transpose((-1, 0, 1)),
    L.Expand((2, 1, 1, 1)),
    L.Slice(starts=1, axes=1),
    L.Slice(stops=(1, 3)),
    L.Slice(axes=(1, 2), steps=(-1, 2)),
    L.Split(2),
    L.Split((1, 3)),
    L.Pad((1, 2), axes=1, value=3),
    *(L.Pad((0, 2, 1, 0, 1, 1), mode=mode) for mode in ("edge", "reflect", "wrap")),
    L.SumOfSquares(),
]


@pytest.mark.parametrize("layer", SEQUENCE_LAYERS, ids=repr)
def test_layers_with_free_batch_and_time(layer):
    x = tl.Input("x", ("batch", "time", 4))
    assert_exports(x, layer(x), normal(2, 5, 4), normal(1, 70, 4))


def several_inputs():
    a, b = tl.Input("a", ("batch", 3)), tl.Input("b", (3,), "int32")
    names = "Subtract Multiply Divide Power Remainder Maximum Minimum MatMul"
    names += " Equal Greater GreaterOrEqual Less LessOrEqual And Or"
    outputs = {name: getattr(L, name)()(a, b) for name in names.split()}
    rows = L.Gather()(L.Shape()(a), L.Constant(0)())
    outputs |= {
        "sum": L.Add()(a, a, tl.Parameter((3,))),
        "joined": L.Concatenate(0)(a, a),
        "truncated": L.Remainder(truncated=True)(a, b),
        "whole": L.Remainder()(L.Divide()(b, 2), -2),
        "chosen": L.Where()(L.Less()(a, 0), b, a),
        "taken": L.Gather(1)(a, b),
        "counted": L.Range()(L.Constant(0)(), rows, L.Constant(1)()),
        "reshaped": L.Squeeze(0)(L.Unsqueeze(0)(L.Reshape()(a, L.Shape()(a)))),
        "scattered": L.ScatterND("multiply")(b, L.Constant([[1]])(), L.Slice(0, 1)(b)),
        "repeated": L.RepeatRows()(tl.Parameter((1, 2)), a),
        "looked_up": L.Embedding(4, 2)(L.Abs()(b)),
        "same": a,
    }
    outputs["again"] = outputs["sum"]
    return [a, b], outputs


def test_layers_of_several_inputs():
    feed = {"a": 3 * normal(5, 3), "b": np.array([2, -3, 1], "int32")}
    assert_exports(*several_inputs(), feed)


def test_a_shape_given_at_run_time():
    x, shape = tl.Input("x", (2, 6)), tl.Input("shape", (3,), "int64")
    node = tl.extend.Node("y", L.Reshape(), ("x", "shape"), ("y",))
    model = tl.Model.from_graph(tl.extend.Graph((x, shape), (), (node,), {"y": "y"}))
    feed = {"x": normal(2, 6), "shape": np.array([3, 2, 2])}
    np.testing.assert_array_equal(
        session(export_model(model)).run(None, feed)[0], model.predict(feed)
    )


IMAGE_LAYERS = [
    L.Conv2d(4, 3, 2, ((0, 1), 2), groups=2, bias=False),
    L.ConvTranspose2d(4, 3, 2, 1, output_padding=1, groups=2),
    L.ConvTranspose2d(3, 2, 2, output_padding=(3, 0)),
    L.GlobalAveragePool(),
    L.BatchNorm(),
    L.MaxPool2d(3, 2, 1, ceil_mode=True),
    L.AveragePool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    *(
        layer
        for padding in ("same", "same_lower")
        for kernel, stride, dilation in [(2, 1, 1), (3, 2, 1), (3, 2, 2), (2, 3, 1), (3, 1, 3)]
        for layer in (
            L.Conv2d(3, kernel, stride, padding, dilation=dilation),
            L.ConvTranspose2d(3, kernel, stride, padding, dilation=dilation),
            L.MaxPool2d(kernel, stride, padding, dilation=dilation),
            L.AveragePool2d(kernel, stride, padding, dilation=dilation),
            L.AveragePool2d(kernel, stride, padding, dilation=dilation, count_include_pad=False),
        )
    ),
]


@pytest.mark.parametrize("layer", IMAGE_LAYERS, ids=repr)
def test_image_layers_at_fixed_and_free_sizes(layer):
    x = tl.Input("x", ("batch", 2, 8, 9))
    assert_exports(x, layer(x), normal(3, 2, 8, 9))
    x = tl.Input("x", ("batch", 2, "height", None))
    assert_exports(x, layer(x), normal(2, 2, 8, 9), normal(1, 2, 7, 12))


SIGNAL_LAYERS = [
    getattr(L, family + rank)(*sizes, 2, 1)
    for family, sizes in [
        ("Conv", (4, 3)),
        ("ConvTranspose", (4, 3)),
        ("MaxPool", (3,)),
        ("AveragePool", (3,)),
    ]
    for rank in ("", "1d")
]


@pytest.mark.parametrize("layer", SIGNAL_LAYERS, ids=repr)
def test_windows_over_one_free_axis(layer):
    x = tl.Input("x", ("batch", 2, "time"))
    assert_exports(x, layer(x), normal(2, 2, 8), normal(1, 2, 13))


def test_an_axis_that_grows_slowly_stays_free():
    x = tl.Input("x", ("batch", 1, "time"))
    y = L.Conv1d(1, 3, 2, "same")(L.Conv1d(1, 1, 100)(x))
    assert_exports(x, y, normal(1, 1, 50), normal(2, 1, 400))


def test_norms_over_unusual_axes():
    x = tl.Input("x", ("batch", 3, 4, 2))
    outputs = [L.LayerNorm(axes=(1, 3))(x), L.BatchNorm(axis=0)(L.ReduceSum((0, 1, 3))(x))]
    assert_exports(x, outputs, normal(2, 3, 4, 2))


def test_tied_weights_are_stored_once():
    x = tl.Input("x", ("batch", "time"), "int64")
    vectors = L.Embedding(7, 4)(x, name="words")
    table = vectors.parameters["weight"]
    logits = L.Dense(7, bias=False)(vectors, parameters={"weight": table})
    back = L.Dense(4, bias=False)(logits, parameters={"weight": table.share(transposed=True)})
    proto = assert_exports(x, {"y": back}, np.array([[1, 6, 0], [2, 2, 3]]))
    assert [tensor.name for tensor in proto.graph.initializer] == ["words.weight"]
    axes = proto.graph.output[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", "time", 4]


CELLS = [
    L.RNN(3),
    L.RNN(3, "relu", bias=False),
    L.RNN(3, "rectified_sqrt"),
    L.LSTM(3),
    L.LSTM(3, "relu", "tanh"),
    L.LSTM(3, "silu", "hard_sigmoid"),
    L.GRU(3),
    L.GRU(3, reset_after=False, bias=False),
    L.GRU(3, "elu"),
    L.GRU(3, "elu", reset_after=False),
    L.RecurCell(3, penalty=0.1, input_limit=0.1, hidden_limit=0.05, spare_units=1),
    L.RecurClockwork(11, cycles=3),
    *(cell(4) for cell in forward_only.CELLS),
]


@pytest.mark.parametrize("cell", CELLS, ids=repr)
@pytest.mark.parametrize("direction", [{}, {"reverse": True}, {"bidirectional": True}], ids=str)
def test_cells(cell, direction):
    x, lengths = tl.Input("x", ("batch", "time", 2)), tl.Input("lengths", ("batch",), "int64")
    cell, outputs = attrs.evolve(cell, **direction), []
    width = cell.units * len(cell.directions)
    start = [L.Dense(width, "sigmoid")(L.ReduceSum(1)(x)) for _ in cell.states]
    if "clock" in cell.states:
        start[1] = L.Floor()(L.Multiply()(start[1], 4))
    for whole, padded, started in itertools.product((True, False), repeat=3):
        variant = attrs.evolve(cell, return_sequences=whole, return_state=padded == started)
        result = variant(x, lengths=lengths if padded else None, initial_state=start * started)
        outputs += result if isinstance(result, tuple) else [result]
    feeds = [
        {"x": normal(4, 6, 2), "lengths": np.array([6, 0, 1, 4])},
        {"x": normal(1, 1, 2), "lengths": np.array([1])},
    ]
    assert_exports([x, lengths], outputs, *feeds)


def test_state_as_inputs_and_outputs(tmp_path):
    model = chain(("batch", "time", 2), L.LSTM(3), L.GRU(4, "gelu"), L.Dense(2))
    tl.save(model, tmp_path / "m.onnx", state=True)
    loaded, x = session(onnx.load(tmp_path / "m.onnx")), normal(2, 6, 2)
    state = {given.name: np.zeros((2, given.shape[1]), "f") for given in loaded.get_inputs()[1:]}
    assert list(state) == ["l0.hidden", "l0.cell", "l1.hidden"]
    chunks = []
    for chunk in np.split(x, [1, 4], axis=1):
        y, *following = loaded.run(["l2", *(f"{k}.next" for k in state)], {"x": chunk, **state})
        state = dict(zip(state, following, strict=True))
        chunks.append(y)
    np.testing.assert_allclose(np.concatenate(chunks, 1), model.predict(x), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(L.GRU(2, bidirectional=True), "backward in time"), (L.Dense(2), "there is none")],
)
def test_state_that_cannot_be_carried_is_refused(layer, message):
    with pytest.raises(tl.UsageError, match=message):
        export_model(chain(("batch", "time", 2), layer), state=True)


@attrs.frozen
class Double(tl.Layer):
    def forward(self, call):
        call.output[...] = 2 * np.asarray(call.input)


@attrs.frozen
class Cube(tl.Activation):
    def forward(self, xp, x):
        return np.asarray(x) ** 3


def test_plugins_give_exporters_and_every_gap_is_listed(register):
    register(layers={"Double": Double}, activations={"Cube": Cube})
    x = tl.Input("x", ("batch", "time", 2))
    y = L.RNN(3, Cube())(Double()(x, name="twice"), name="cell")
    with pytest.raises(tl.UsageError, match=r"twice .*py, line .*onnx_exporters.* cell .*\*\* 3"):
        export_model(tl.Model(x, y))
    exporters = {
        "Double": lambda node: node.add("Mul", node.input, 2),
        "Cube": lambda node: node.add("Pow", node.input, 3),
    }
    register("exporters", onnx_exporters=exporters)
    assert_exports(x, y, 0.3 * normal(2, 3, 2))


def scaling(factor):
    """Return a new class called Dense, and its exporter."""

    @attrs.frozen
    class Dense(tl.Layer):
        def forward(self, call):
            call.xp.multiply(call.input, factor, out=call.output)

    return Dense, lambda node: node.add("Mul", node.input, factor)


def test_layers_of_one_name_each_get_their_own_exporter(register):
    x = tl.Input("x", ("batch", 2))
    y = L.Dense(3)(x)
    for provider, factor in (("first", 2), ("second", 3)):
        layer, exporter = scaling(factor)
        register(provider, layers={"Dense": layer}, onnx_exporters={"Dense": exporter})
        y = layer()(y)
    assert_exports(x, y, normal(4, 2))


def test_subclasses_of_layers_that_inline_nodes_or_have_a_formula():
    x = tl.Input("x", ("batch", 2, "time"))
    conv, dense = (type(f"My{cls.__name__}", (cls,), {}) for cls in (L.Conv, L.Dense))
    y = dense(3, "softmax")(conv(4, 3, 2, "same")(x).mean(2))
    assert_exports(x, y, normal(2, 2, 8), normal(1, 2, 13))


def test_a_subclass_with_its_parents_name_and_module_is_traced(register):
    def forward(self, call):
        call.output[...] = -call.input @ call.parameters["weight"].T

    members = {"__module__": "tapeloom_plugins.extras", "forward": forward}
    register(layers={"Dense": (lookalike := type("Dense", (L.Dense,), members))})
    x = tl.Input("x", ("batch", 2))
    assert_exports(x, lookalike(3)(x), normal(4, 2))


@pytest.mark.parametrize("name", ["x", "level"])
def test_an_output_cannot_take_the_name_of_another_value(name):
    x = tl.Input("x", ("batch", 2))
    with pytest.raises(tl.UsageError, match=f"output '{name}' has the name of an input or a param"):
        export_model(tl.Model(x, {name: x * tl.Parameter((2,), 1.0, name="level")}))
