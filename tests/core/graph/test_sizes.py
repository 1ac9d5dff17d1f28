import itertools
import operator

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from tapeloom.extend import conditions, sizes, spec_of

BATCH, TIME = sizes.Size.axis("batch"), sizes.Size.axis("time")
GRID = list(itertools.product([1, 2, 7], [1, 2, 3, 5, 12, 13, 5000]))
STEPS = {
    "add": (operator.add, operator.add),
    "subtract": (operator.sub, operator.sub),
    "multiply": (operator.mul, operator.mul),
    "maximum": (sizes.maximum, max),
    "minimum": (sizes.minimum, min),
}
trees = st.recursive(
    st.sampled_from(["batch", "time"]) | st.integers(-6, 6),
    lambda inner: (
        st.tuples(st.sampled_from(list(STEPS)), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([-3, 2, 4, "batch"]))
    ),
    max_leaves=6,
)


def calculate(tree, batch, time):
    if not isinstance(tree, tuple):
        return {"batch": batch, "time": time}.get(tree, tree)
    name, left, right = tree[0], *(calculate(part, batch, time) for part in tree[1:])
    if name in STEPS:
        return STEPS[name][isinstance(batch, int)](left, right)
    return left // right if name == "//" else left % right


@settings(max_examples=300)
@given(trees)
def test_a_formula_gives_what_integers_do_and_keeps_to_its_bounds(tree):
    formula = calculate(tree, BATCH, TIME)
    for batch, time in GRID:
        wanted = calculate(tree, batch, time)
        assert sizes.evaluate(formula, {BATCH: batch, TIME: time}) == wanted
        assert sizes.lowest(formula) <= wanted <= -sizes.lowest(-formula)


bounds = st.none() | st.integers(-14, 14) | st.sampled_from([BATCH - 3, TIME // 2, 4 - TIME])


@settings(max_examples=200)
@given(bounds, bounds, st.sampled_from([None, 1, 2, 5, -1, -3]))
def test_a_slice_takes_the_positions_that_python_does(start, stop, step):
    formulas = sizes.sliced(TIME, slice(start, stop, step))
    for batch, time in GRID:
        at = {BATCH: batch, TIME: time}
        first, count = (sizes.evaluate(size, at) for size in formulas)
        wanted = range(time)[sizes.evaluate(start, at) : sizes.evaluate(stop, at) : step]
        assert range(first, first + count * (step or 1), step or 1) == wanted


def test_sizes_that_are_always_equal_have_one_formula():
    head, tail = (sizes.sliced(TIME, cut)[1] for cut in (slice(4800), slice(4800, None)))
    assert head + tail == TIME
    assert sizes.sliced(TIME, slice(-4800))[1] == tail
    assert sizes.sliced(TIME, slice(-1, None)) == (TIME - 1, 1)
    assert BATCH * (TIME - 4) * 6 // (BATCH * (TIME - 4) * 2) == 3
    assert ((TIME + 1) // 2 + 1) // 2 == (TIME + 3) // 4


def test_code_is_run_for_each_answer_but_for_those_that_it_refuses():
    def rule():
        if TIME > 512:
            raise tl.UsageError("too long")
        return "short" if TIME < 8 else "long"

    assert [case.result for case in conditions.cases(rule)] == ["long", "short"]
    with pytest.raises(conditions.FreeSizeError, match="'time' as a plain number"):
        conditions.cases(lambda: range(TIME))


@pytest.mark.parametrize("cut", [slice(2000, None), slice(None, None, 2048), slice(5000), slice(2)])
def test_a_cut_of_a_free_axis_is_free_however_far_it_reaches(cut):
    x = tl.Input("x", ("batch", "time", 1))
    assert x[:, cut].shape == ("batch", None, 1)


@pytest.mark.parametrize("frame", [3, 80, 441])
def test_a_free_axis_can_be_cut_into_frames_of_any_size(frame):
    audio = tl.Input("audio", ("batch", "time"))
    frames = audio.reshape(audio.shape[0], -1, frame)
    assert spec_of(frames).shape == (BATCH, TIME // frame, frame)
    samples = np.arange(2 * 7 * frame, dtype="float32").reshape(2, -1)
    found = tl.Model(audio, frames, backend="numpy").predict(samples)
    np.testing.assert_array_equal(found, samples.reshape(2, 7, frame))


def test_a_rule_that_takes_only_plain_numbers_still_gives_fixed_and_free_axes():
    @attrs.frozen
    class Head(tl.Layer):
        def output(self, x):
            return x.with_shape(*np.broadcast_to(0, x.shape)[:, :5000, :2].shape)

    assert Head()(tl.Input("x", ("batch", "time", 3))).shape == ("batch", None, 2)


def test_the_last_steps_of_a_free_axis_can_size_a_weight():
    x = tl.Input("x", ("batch", "time", 2))
    model = tl.Model(x, tl.layers.Dense(1)(x[:, -3:].reshape(x.shape[0], -1)), backend="numpy")
    assert model.predict(np.ones((4, 9, 2))).shape == (4, 1)
    with pytest.raises(tl.UsageError, match="needs a weight of shape"):
        model.predict(np.ones((4, 2, 2)))


def test_parameters_are_sized_from_a_formula_and_never_from_trial_sizes():
    x = tl.Input("x", ("batch", "width"))
    assert tl.layers.Dense(2)(x[:, :8:2]).parameters["weight"].shape == (2, 4)
    assert tl.layers.Dense(2)(x[:, :50_000]).parameters["weight"].shape == (2, 50_000)

    class Coarse(tl.Layer):
        def parameters(self, x):
            return {"table": tl.Parameter((1 + x.shape[1] // 100_000,))}

    with pytest.raises(tl.UsageError, match="need 'width' as a plain number"):
        Coarse()(x)
