"""If, Loop and Scan: against ONNX Runtime and finite differences, and written back."""

import warnings

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from support.onnx_files import assert_matches_runtime, runtime_outputs, trainable, write_model
from tapeloom.extend import infer


def floats(*shape, seed=0):
    return normal(*shape, seed=seed).astype("float32")


WEIGHTS = {"w": floats(3, 4, seed=1), "u": floats(4, 4, seed=2) / 2}
SEQUENCES = {"x": floats(2, 5, 3), "h": floats(2, 4, seed=3)}


def check(path, *feeds):
    """Load a file, and check its outputs, its gradients, write-back and our own format."""
    model = tl.load(path, backend="numpy")
    double = model.clone(dtype="float64")
    for feed in feeds:
        assert_matches_runtime(model, path, feed)
        wide = {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in feed.items()}
        assert_gradients_match_differences(double, wide, probes=1)
    for name in trainable(model):
        model.parameters[name][...] *= 1.1
    tl.save(model, changed := path.with_name("changed.onnx"), into=path)
    tl.save(model, own := path.with_name("changed.tape"))
    for feed in feeds:
        assert_matches_runtime(tl.load(own, backend="numpy"), changed, feed)
    return model


def layers_run(model, feed):
    known = model.graph.deciding_values()
    specs = {k: tl.Spec(v.shape, v.dtype, v if k in known else None) for k, v in feed.items()}
    return [type(site.node.layer).__name__ for site in infer(model.graph, specs, model.dtype)[0]]


def branching(tmp_path, condition, inputs=""):
    """Both branches call their weight `w`."""
    text = f"""(float[N, 2] x{inputs}) => (float[N, 2] y) {{
        {condition}
        y = If(c) <
            then_branch = yes () => (float[N, 2] z) <float[2, 2] w = {{1, 2, 3, 4}}> {{
                p = MatMul(x, w)  z = Tanh(p) }},
            else_branch = no () => (float[N, 2] z) {{
                w = Constant<value = float[2, 2] {{-1, 0.5, 2, 1}}>()  z = MatMul(x, w) }}>
    }}"""
    return write_model(tmp_path / "m.onnx", text)


def test_a_constant_condition_leaves_only_its_branch(tmp_path):
    model = check(branching(tmp_path, "c = Constant<value = bool {0}>()"), {"x": floats(3, 2)})
    assert list(model.parameters) == ["w_1"]
    assert [type(node.layer).__name__ for node in model.graph.nodes] == ["Dense"]


def test_a_condition_on_a_shape_folds_at_binding(tmp_path):
    path = branching(tmp_path, "n = Shape<end = 1>(x) k = Constant<value_int = 2>() c = Less(n, k)")
    model = check(path, one := {"x": floats(1, 2)}, three := {"x": floats(3, 2)})
    assert "Activation" in layers_run(model, one)
    assert set(layers_run(model, three)) == {"Dense", "Identity"}


def test_an_input_picks_the_branch_that_trains(tmp_path):
    path = branching(tmp_path, "k = Constant<value_int = 16>() c = Equal(rate, k)", ", int64 rate")
    feeds = [{"x": floats(6, 2), "rate": np.array(rate)} for rate in (16, 8)]
    model = check(path, *feeds)
    assert trainable(model) == {"w", "w_1"}
    before = {name: array.copy() for name, array in model.parameters.items()}
    tl.Trainer(model, "mse").fit((feeds[1], floats(6, 2)), max_steps=3, batch_size=4)
    changed = [name for name in before if (before[name] != model.parameters[name]).any()]
    assert changed == ["w_1"]


POSITIVE = "s = ReduceSum<keepdims = 0>(x) k = Constant<value_float = 0.0>() c = Greater(s, k)"


def test_a_computed_condition_picks_at_run_time(tmp_path):
    x = abs(floats(3, 2))
    model = check(branching(tmp_path, POSITIVE), {"x": x}, {"x": -x})
    assert "If" in layers_run(model, {"x": x})


def test_run_time_branches_must_agree_on_shapes(tmp_path):
    text = f"""(float[N, 2] x) => (float[?, ?] y) {{ {POSITIVE}
        y = If(c) <then_branch = yes () => (float[?, ?] a) {{ a = Transpose(x) }},
                   else_branch = no () => (float[?, ?] b) {{ b = Neg(x) }}> }}"""
    model = tl.load(write_model(tmp_path / "m.onnx", text))
    with pytest.raises(tl.UsageError, match=r"y \(If\) gives .* in one branch"):
        model.predict(floats(3, 2))


def test_the_problems_of_both_branches_are_listed(tmp_path):
    text = f"""(float[N, 2] x) => (float[N, 2] y) {{ {POSITIVE}
        y = If(c) <then_branch = yes () => (float[N, 2] a) {{ a = my.One(x) }},
                   else_branch = no () => (float[N, 2] b) {{ b = my.Two(x) }}> }}"""
    with pytest.raises(tl.FileError, match=r"(?s)my\.(One.*my\.Two|Two.*my\.One)"):
        tl.load(write_model(tmp_path / "m.onnx", text))


STEP = "a = MatMul(xt, w)  b = MatMul(s, u)  t = Add(a, b)  next = Tanh(t)"
LENGTH = "one = Constant<value_int = 1>()  sizes = Shape(x)  length = Gather(sizes, one)"


def looping(tmp_path, step, bounds='length, ""', outputs="float[N, 4] last, float[T, N, ?] all"):
    text = f"""(float[N, T, 3] x, float[N, 4] h) => ({outputs}) {{
        {LENGTH}  six = Constant<value_int = 6>()  yes = Constant<value = bool {{1}}>()
        last, all = Loop({bounds}, h) <body = step (int64 i, bool c, float[N, 4] s)
            => (bool more, float[N, 4] next, float[N, ?] shown) {{ {step} }}>
    }}"""
    return write_model(tmp_path / "m.onnx", text, **WEIGHTS)


FORWARD = f"xt = Gather<axis = 1>(x, i)  {STEP}"


@pytest.mark.parametrize(
    ("step", "is_cell"),
    [
        (f"{FORWARD}  more = Identity(c)  shown = Identity(next)", True),
        (f"{FORWARD}  more = Identity(c)  shown = Concat<axis = 1>(a, next, xt)", True),
        (  # Backward in time, and stopped by the step's number.
            f"end = Sub(length, one)  j = Sub(end, i)  xt = Gather<axis = 1>(x, j)  {STEP}"
            "  more = LessOrEqual(i, one)  shown = Neg(next)",
            True,
        ),
        (  # The rows meet.
            f"{FORWARD}  more = Identity(c)  m = ReduceMean<axes = [0]>(next) shown = Sub(next, m)",
            True,
        ),
        (  # A shape follows the step's number.
            "zero = Constant<value_int = 0>()  j = Add(i, one)  past = Range(zero, j, one)"
            "  seen = Gather<axis = 1>(x, past)  xt = ReduceMean<axes = [1], keepdims = 0>(seen)"
            f"  {STEP}  more = Identity(c)  shown = Identity(next)",
            False,
        ),
    ],
)
def test_loops_over_a_sequence(tmp_path, step, is_cell):
    single = {"x": floats(1, 1, 3), "h": floats(1, 4)}
    model = check(looping(tmp_path, step, "length, yes"), SEQUENCES, single)
    assert trainable(model) == {"w", "u"}
    assert ("Scan" in layers_run(model, SEQUENCES)) == is_cell


def test_a_loop_trains_on_the_compiled_sweep(tmp_path):
    pytest.importorskip("numba")
    path = looping(tmp_path, f"{FORWARD}  more = Identity(c)  shown = Identity(next)")
    fast, plain = (tl.load(path, backend=name) for name in ("numba", "numpy"))
    assert fast.graph.output_batch_axes == {"all": 1}
    found = []
    for tape in (fast.tape(), plain.tape()):
        found.append(tape.backward(tape.forward(SEQUENCES)).parameters)
    for name, gradient in found[0].items():
        np.testing.assert_allclose(gradient, found[1][name], 1e-4, 1e-5)
    (row,) = (line for line in str(fast.profile(SEQUENCES)).splitlines() if "Scan" in line)
    assert row.endswith("%")  # No reason follows for having no kernel.


def test_a_gradient_can_be_stopped_at_a_loop(tmp_path):
    text = """(float[N, 2] x) => (float[N, 2] y) {
        a = MatMul(x, w)  k = Constant<value_int = 2>()
        last = Loop(k, "", a) <body = step (int64 i, bool c, float[N, 2] s)
            => (bool c, float[N, 2] next) { next = Tanh(s) }>
        y = Add(a, last) }"""
    model = tl.load(
        write_model(tmp_path / "m.onnx", text, w=np.eye(2, dtype="f4")), backend="numpy"
    )
    plan, x = tl.Plan(stop_gradient="last"), floats(1, 2)
    expected = np.eye(2) - x.T @ model.predict(x)
    tl.Trainer(model, "mse", tl.optimizers.SGD(1.0), plan=plan).step(x, 0 * x)
    np.testing.assert_allclose(model.parameters["w"], expected, 1e-5, 1e-6)


UNTIL_SMALL = (
    "next = Mul(s, half)  shown = Identity(next)  size = ReduceMax<keepdims = 0>(next)"
    "  more = Greater(size, half)"
)
HALF = "half = Constant<value_float = 0.5>()"


def test_a_bounded_loop_stops_on_a_computed_value(tmp_path):
    path = looping(tmp_path, f"{HALF} {UNTIL_SMALL}", "length, yes", "float[N, 4] last")
    check(path, *(SEQUENCES | {"h": scale * abs(SEQUENCES["h"])} for scale in (0.1, 3, 1000)))


@pytest.mark.parametrize(
    ("step", "bounds", "outputs", "message"),
    [
        (UNTIL_SMALL, '"", yes', "float[N, 4] last", "no loop runs without a bound"),
        (UNTIL_SMALL, "length, yes", "float[T, N, 4] all", "length of its stacked outputs"),
        (
            "next = Neg(s)  shown = Neg(s)  more = Identity(c)",
            '"", yes',
            "float[N, 4] last",
            "does not stop within 1,000,000 steps",
        ),
    ],
)
def test_a_loop_that_cannot_run_is_refused_by_name(tmp_path, step, bounds, outputs, message):
    with pytest.raises(tl.FileError, match=rf"last \(Loop\) .*{message}"):
        tl.load(looping(tmp_path, f"{HALF} {step}", bounds, outputs))


def test_a_counter_that_never_stops_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tapeloom_plugins.layers.control.counter.MOST_TESTS", 50)
    step = "next = Neg(s)  shown = Neg(s)  j = Add(i, one)  more = Greater(j, i)"
    with pytest.raises(tl.FileError, match=r"last \(Loop\) does not stop within 50 steps"):
        tl.load(looping(tmp_path, step, '"", yes'))


def test_a_trip_count_can_be_an_input(tmp_path):
    text = """(float[N, 4] h, int64 n) => (float[N, 4] last) {
        last = Loop(n, "", h) <body = step (int64 i, bool c, float[N, 4] s)
            => (bool c, float[N, 4] next) { b = MatMul(s, u)  next = Sin(b) }> }"""
    path = write_model(tmp_path / "m.onnx", text, **WEIGHTS)
    model = check(path, *({"h": SEQUENCES["h"], "n": np.array(n)} for n in (3, 0)))
    with pytest.raises(tl.UsageError, match=r"last.* does not stop within"):
        model.predict({"h": SEQUENCES["h"], "n": np.array(2**62)})


def test_a_scan_has_its_axes_and_directions(tmp_path):
    text = f"""(float[N, T, 3] x, float[N, 4] h) => (float[N, 4] last, float[N, 4, T] all) {{
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [-2],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[N, 4] s, float[N, 3] xt) => (float[N, 4] next, float[N, 4] shown)
            {{ {STEP}  shown = Neg(next) }}> }}"""
    model = check(write_model(tmp_path / "m.onnx", text, **WEIGHTS), SEQUENCES)
    assert "Scan" in layers_run(model, SEQUENCES)


@pytest.mark.parametrize(
    "cell",
    [
        tl.layers.RNN(4, "gelu"),
        tl.layers.LSTM(4, "elu", bidirectional=True),
        tl.layers.GRU(2, "softplus", reverse=True, return_sequences=False),
    ],
    ids=["rnn", "lstm", "gru"],
)
def test_our_own_scans_load(tmp_path, cell):
    x = tl.Input("x", ("batch", "time", 3))
    lengths, resets = tl.Input("n", ("batch",), "int64"), tl.Input("r", ("batch", "time"), "bool")
    original = tl.Model([x, lengths, resets], cell(x, lengths=lengths, resets=resets))
    tl.save(original, path := tmp_path / "m.onnx")
    feed = {"x": SEQUENCES["x"], "n": np.array([5, 2]), "r": floats(2, 5) > 0.5}
    model = check(path, feed)
    assert trainable(model) == set(original.parameters)
    assert layers_run(model, feed).count("Scan") == len(cell.directions)


def test_more_steps_than_the_sequence_has_are_an_error(tmp_path):
    model = tl.load(looping(tmp_path, f"{FORWARD} more = Identity(c) shown = Neg(s)", "six, yes"))
    with pytest.raises(tl.UsageError, match=r"last \(Loop\) expects sequences of one length"):
        model.predict(SEQUENCES)


def test_noise_in_a_run_time_branch_has_its_gradient(tmp_path):
    text = f"""(float[N, 3] x) => (float[N, 4] y) {{ {POSITIVE}  a = MatMul(x, w)
        y = If(c) <then_branch = yes () => (float[N, 4] p) {{ p = Dropout(a) }},
                   else_branch = no () => (float[N, 4] q) {{ q = Neg(a) }}> }}"""
    text = text.replace("value_float = 0.0", "value = float {0}")
    path, x = write_model(tmp_path / "m.onnx", text, 11, **WEIGHTS), abs(normal(9, 3)).astype(float)
    model = tl.load(path).clone(dtype="float64")
    tape = model.tape(training=True)
    assert ((tape.forward(x) == 0) != (tape.forward(x) == 0)).any()
    assert model.predict(x).all()
    assert_gradients_match_differences(model, x, probes=1)


def test_the_standard_voice_detector(shared_data, tmp_path):
    path = shared_data / "onnx" / "silero_vad.onnx"
    model = tl.load(path, backend="numpy")
    feeds = [
        {"input": floats(3, size) / 9, "state": floats(2, 3, 128) / 9, "sr": np.array(rate)}
        for rate, size in ((16000, 576), (8000, 288))
    ]
    assert model.predict(feeds[0], batch_size=2)["stateN"].shape == (2, 3, 128)
    trainer = tl.Trainer(model, {"output": "mse"}, tl.optimizers.Adam(1e-5))
    for feed in feeds:
        assert_matches_runtime(tl.load(path, backend="numpy"), path, feed, 1e-4)
        losses = [trainer.step(feed, np.ones((3, 1))) for _ in range(3)]
        assert losses[-1] < losses[0]
    tl.save(model, tmp_path / "out.onnx", into=path)
    for feed in feeds:
        assert_matches_runtime(model, tmp_path / "out.onnx", feed, 1e-4)


@pytest.fixture(scope="module")
def scripts():
    """PyTorch modules with control flow, from (batch, time, 3), by name."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")

    class Base(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = torch.nn.Linear(3, 4), torch.nn.Linear(4, 4)
            self.cell, self.norm = torch.nn.LSTMCell(3, 4), torch.nn.BatchNorm1d(4)

    class Stacking(Base):
        def forward(self, x):
            h, c, steps = torch.zeros(x.size(0), 4), torch.zeros(x.size(0), 4), []
            for time in range(x.size(1)):
                h, c = self.cell(x[:, time], (h, c))
                steps.append(h)
            return torch.stack(steps, 1)

    class Counting(Base):
        def forward(self, x):
            context, time = self.inner(x).mean(1), 0
            h = context
            while time < x.size(1):
                h = torch.tanh(self.norm(self.outer(h)) + self.inner(x[:, time])) * context
                time += 2
            return h / time

    class Nested(Base):
        def forward(self, x):
            h, steps = self.inner(x[:, 0]), []
            for each in x.split(1, 1):
                for _ in range(x.size(2)):
                    h = torch.tanh(self.outer(h) + self.inner(each[:, 0]))
                    steps.append(h)
            return torch.cat(steps, -1)

    class Stopping(Base):
        def forward(self, x):
            h, count = self.inner(x[:, 0]), 0
            while count < 6 and bool(h.abs().max() > 0.7):
                h, count = torch.tanh(self.outer(h)), count + 1
            return h

    modules = {cls.__name__: cls for cls in (Stacking, Counting, Nested, Stopping)}

    def export(name, path, axes):
        torch.manual_seed(0)
        module = modules[name]()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            script, example = torch.jit.script(module.eval()), (torch.zeros(1, 5, 3),)
            torch.onnx.export(
                script, example, path, dynamo=False, input_names=["x"], dynamic_axes=axes
            )
        return path

    return export


@pytest.mark.parametrize("name", ["Stacking", "Counting", "Nested", "Stopping"])
def test_scripted_pytorch(scripts, tmp_path, name):
    feed = {"x": 2 * floats(2, 3, 3)}
    model = check(scripts(name, tmp_path / "m.onnx", {"x": {0: "rows", 1: "time"}}), feed)
    assert ("Scan" in layers_run(model, feed)) == (name != "Stopping")
    assert not any(parameter.statistic for parameter in model.graph.parameters)


def test_a_loop_that_was_exported_for_one_sample_takes_a_batch(scripts, tmp_path):
    path, x = scripts("Stacking", tmp_path / "m.onnx", None), floats(3, 5, 3)
    model = tl.load(path, backend="numpy")
    assert not model.graph.one_at_a_time
    assert all(name.startswith("cell.") for name in trainable(model))
    rows = [next(iter(runtime_outputs(path, {"x": row[None]}).values())) for row in x]
    np.testing.assert_allclose(model.predict(x), np.concatenate(rows), 1e-5, 1e-6)


def test_a_loop_s_gradients_file_declares_the_ranks_that_a_runtime_needs(scripts, tmp_path):
    path = scripts("Counting", tmp_path / "m.onnx", {"x": {0: "rows", 1: "time"}})
    trainer = tl.Trainer(tl.load(path, backend="numpy"), "mse")
    tl.save(trainer, path, graph="gradients")
    x, target = floats(2, 3, 3), floats(2, 4)
    found = runtime_outputs(path, {"x": x, "target": target})
    np.testing.assert_allclose(found["loss"], trainer.step(x, target), 1e-5)
