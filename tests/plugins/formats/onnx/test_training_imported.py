"""Training files of imported models: with branches and loops, and from other people's exporters."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_exports import export_model, session
from support.onnx_files import write_model
from support.onnx_training import File, assert_gradients_match, assert_steps_match

WEIGHTS = {"w": normal(3, 4, seed=1), "u": normal(4, 4, seed=2) / 2}


def imported(tmp_path, text, **options):
    model = tl.load(write_model(tmp_path / "m.onnx", text, **WEIGHTS), backend="numpy")
    return tl.Trainer(model, "mse", **options)


def check(trainer, *batches):
    """Check the gradients file, and the plain export, which writes bodies in the same way."""
    assert_gradients_match(trainer, *batches)
    exported = session(export_model(trainer.model))
    for batch in batches:
        feed = batch.inputs if isinstance(batch.inputs, dict) else {"x": batch.inputs}
        (found,) = exported.run(None, feed)
        np.testing.assert_allclose(found, trainer.model.predict(feed), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    "condition",
    [
        "s = ReduceSum<keepdims = 0>(x)  k = Constant<value_float = 0.0>()  c = Greater(s, k)",
        "n = Shape<end = 1>(x)  k = Constant<value_int = 2>()  c = Less(n, k)",
    ],
    ids=["computed", "shape"],
)
def test_only_the_branch_that_is_taken_gets_a_gradient(tmp_path, condition):
    text = f"""(float[N, 3] x) => (float[N, 4] y) {{ {condition}  h = MatMul(x, w)
        y = If(c) <then_branch = yes () => (float[N, 4] a) {{ p = MatMul(h, u)  a = Tanh(p) }},
                   else_branch = no () => (float[N, 4] b) {{ b = Sin(h) }}> }}"""
    batches = tl.Batch(abs(normal(1, 3)), normal(1, 4)), tl.Batch(-abs(normal(3, 3)), normal(3, 4))
    check(imported(tmp_path, text), *batches)


def looping(step):
    return f"""(float[N, T, 3] x, float[N, 4] h) => (float[N, 4] y) {{
        one = Constant<value_int = 1>()  sizes = Shape(x)  length = Gather(sizes, one)
        half = Constant<value_float = 0.5>()  yes = Constant<value = bool {{1}}>()
        start = MatMul(h, u)
        last = Loop(length, yes, start) <body = step (int64 i, bool c, float[N, 4] s)
            => (bool more, float[N, 4] next) {{
                xt = Gather<axis = 1>(x, i)  a = MatMul(xt, w)  b = MatMul(s, u)  t = Add(a, b)
                {step} }}>
        y = Add(last, start) }}"""


SEQUENCES = [
    tl.Batch({"x": normal(rows, time, 3), "h": normal(rows, 4)}, normal(rows, 4, seed=1))
    for rows, time in ((2, 5), (1, 1))
]


@pytest.mark.parametrize(
    ("step", "stopped"),
    [
        ("next = Tanh(t)  more = Identity(c)", ()),
        ("next = Tanh(t)  more = Identity(c)", "last"),
        ("next = Tanh(t)  size = ReduceMin<keepdims = 0>(next)  more = Less(size, half)", ()),
    ],
    ids=["plain", "stopped", "ends on a value"],
)
def test_a_loop_over_a_free_axis(tmp_path, step, stopped):
    trainer = imported(tmp_path, looping(step), plan=tl.Plan(stop_gradient=stopped))
    check(trainer, *SEQUENCES)


def test_a_loop_of_stacked_cells_survives_the_runtimes_optimizer(tmp_path):
    """The lower cell's state is both an output of the body and an operand of a product."""
    text = """(float[N, T, 3] x, float[N, 4] h) => (float[N, 4] y) {
        steps = Transpose<perm = [1, 0, 2]>(x)
        below, y = Scan(h, h, steps) <num_scan_inputs = 1, body = step
            (float[N, 4] low, float[N, 4] high, float[N, 3] xt)
            => (float[N, 4] lower, float[N, 4] upper) {
                a = MatMul(xt, w)  b = Add(a, low)  lower = Tanh(b)
                c = MatMul(lower, u)  d = Add(c, high)  upper = Tanh(d) }> }"""
    check(imported(tmp_path, text), *SEQUENCES)


def test_noise_in_a_loop_is_refused(tmp_path):
    trainer = imported(tmp_path, looping("next = Dropout(t, half, yes)  more = Identity(c)"))
    with pytest.raises(tl.UsageError, match=r"last \(Loop\) .*Dropout.* draws noise"):
        File(trainer)


@pytest.mark.parametrize(
    "reading",
    [
        "past = Range(zero, j, one)  seen = Gather<axis = 1>(x, past)",
        "a1 = Unsqueeze(i, first)  a2 = Unsqueeze(j, first)  seen = Slice(x, a1, a2, second)",
    ],
    ids=["all the past", "a slice"],
)
def test_sizes_in_a_loop_may_follow_the_steps_number(tmp_path, reading):
    step = f"""zero = Constant<value_int = 0>()  j = Add(i, one)
        first = Constant<value_ints = [0]>()  second = Constant<value_ints = [1]>()  {reading}
        p = MatMul(seen, w)  m = ReduceMean<keepdims = 0>(p)  q = Add(t, m)  next = Tanh(q)
        more = Identity(c)"""
    check(imported(tmp_path, looping(step)), *SEQUENCES)


def test_branches_may_differ_in_their_sizes_but_not_in_their_ranks(tmp_path):
    text = """(float[N, 3] x) => (float[N, ?] y) {
        n = Shape<end = 1>(x)  k = Constant<value_int = 77>()  c = Equal(n, k)  h = MatMul(x, w)
        t = Transpose(w)  g = MatMul(h, t)
        y = If(c) <then_branch = yes () => (float[N, 3] a) { a = Neg(g) },
                   else_branch = no () => (float[N, 4] b) { b = Sin(h) }> }"""
    batches = tl.Batch(normal(2, 3), normal(2, 4)), tl.Batch(normal(77, 3), normal(77, 3))
    check(imported(tmp_path, text), *batches)
    text = text.replace("(float[N, 3] a) { a = ", "(float a) { a = ").replace(
        "Neg(", "ReduceSum<keepdims = 0>("
    )
    with pytest.raises(tl.UsageError, match=r"y \(If\) gives .* in one branch"):
        File(imported(tmp_path, text))


def test_the_silero_voice_detector(shared_data):
    model = tl.load(shared_data / "onnx" / "silero_vad.onnx", backend="numpy")
    feed = {"input": normal(2, 576) / 4, "state": normal(2, 2, 128) / 4, "sr": np.array(16_000)}
    slow = feed | {"input": feed["input"][:, ::2], "sr": np.array(8_000)}
    batches = [tl.Batch(each, np.array([[1], [0]], "float32")) for each in (feed, slow)]
    trainer = tl.Trainer(model, {"output": "mse"}, tl.optimizers.SGD(1e-3, momentum=0.9))
    assert_steps_match(trainer, batches * 10)
