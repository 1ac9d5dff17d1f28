import pytest

import tapeloom as tl
from support import chain


def shapes(summary):
    return [row.shape for row in summary.rows]


def test_free_axes_are_followed_by_name():
    layers = tl.layers.Transpose((1, 0, 2)), tl.layers.Dense(5), tl.layers.Reshape((-1, 5))
    summary = chain(("batch", "time", 3), *layers).summary(batch=3, time=5)
    assert shapes(summary)[1:] == [("time", "batch", 3), ("time", "batch", 5), (None, 5)]
    assert [row.parameters for row in summary.rows] == [0, 0, 20, 0]


def test_the_arena_is_shown_for_the_given_sizes(backend):
    layers = tl.layers.Conv2d(8, 3), tl.layers.BatchNorm(), tl.layers.Activation("relu")
    layers += tl.layers.MaxPool2d(2), tl.layers.Flatten(), tl.layers.Dense(10)
    model = chain(("batch", 3, 16, 16), *layers, backend=backend)
    small, large = model.summary(batch=4), model.summary(batch=64)
    assert small.arena_bytes < large.live_bytes <= large.arena_bytes <= 1.15 * large.live_bytes
    assert f"batch=64: {large.arena_bytes:,} bytes" in large


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"bacth": 2}, "Did you mean 'batch'"),
        ({"batch": 0}, "size of 'batch'"),
        ({"time": 2}, "l0"),
    ],
)
def test_sizes_are_checked(sizes, message):
    with pytest.raises(tl.UsageError, match=message):
        chain(("batch", 1, "time"), tl.layers.Conv1d(1, 3)).summary(**sizes)


def test_a_layer_without_a_gradient_only_costs_the_arena():
    class Ranks(tl.Layer):
        def forward(self, call):
            call.output[...] = [sorted(row) for row in call.input.tolist()]

    summary = chain(("batch", 3), Ranks()).summary(batch=2)
    assert (shapes(summary)[-1], summary.arena_bytes) == (("batch", 3), None)


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    x = tl.Input("<b>x", ("batch", 3))
    page = tl.Model(x, tl.layers.Dense(2)(x))._repr_html_()
    assert all(part in page for part in ("<table>", "&lt;b&gt;x", "(batch, 2)", "8 parameters"))
    assert "<b>" not in page
