import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.references import assert_matches_golden, assert_matches_torch, golden_cases

AXES = st.lists(
    st.fixed_dictionaries(
        {
            "kernel_size": st.integers(1, 3),
            "stride": st.integers(1, 3),
            "dilation": st.integers(1, 2),
            "padding": st.tuples(st.integers(0, 2), st.integers(0, 2)),
            "size": st.integers(6, 8),
        }
    ),
    min_size=1,
    max_size=3,
).map(lambda axes: {key: tuple(axis[key] for axis in axes) for key in axes[0]})
SMALL = st.integers(1, 3)


@settings(max_examples=60)
@given(AXES, SMALL, SMALL, SMALL, SMALL, st.booleans())
def test_convolutions_match_torch(torch, axes, batch, groups, inward, outward, transposed):
    axes, functions = dict(axes), torch.nn.functional
    sizes = axes.pop("size")
    shared = {"stride": axes["stride"], "dilation": axes["dilation"], "groups": groups}
    pads = [amount for pair in reversed(axes["padding"]) for amount in pair]
    extra = tuple(stride - 1 for stride in axes["stride"])

    def reference(x, weight, bias):
        if not transposed:
            convolve = getattr(functions, f"conv{len(sizes)}d")
            return convolve(functions.pad(x, pads), weight, bias, **shared)
        convolve = getattr(functions, f"conv_transpose{len(sizes)}d")
        whole = convolve(x, weight, bias, output_padding=extra, **shared)
        return functions.pad(whole, [-amount for amount in pads])

    if transposed:
        layer = tl.layers.ConvTranspose(
            groups * outward, groups=groups, output_padding=extra, **axes
        )
    else:
        layer = tl.layers.Conv(groups * outward, groups=groups, **axes)
    assert_matches_torch(torch, layer, (batch, groups * inward, *sizes), reference, backend="numpy")


@pytest.mark.parametrize(
    ("kernel", "shape"), [(3, (5, 40, 18, 18)), (3, (3, 32, 30, 30)), (1, (3, 300, 30, 30))]
)
def test_batches_too_large_to_unfold_at_once(torch, kernel, shape):
    def reference(x, weight, bias):
        return torch.nn.functional.conv2d(x, weight, bias, padding="same")

    assert_matches_torch(torch, tl.layers.Conv2d(4, kernel, padding="same"), shape, reference)


@pytest.mark.parametrize(
    "layer",
    [
        tl.layers.Conv1d(4, 3, 2, "same_lower", groups=2),
        tl.layers.Conv1d(8, 2, groups=4, bias=False),
        tl.layers.Conv1d(3, 1, padding=1),
        tl.layers.ConvTranspose1d(2, 3, 2, "same"),
        tl.layers.ConvTranspose1d(2, 1, padding=((1, 0),), output_padding=1),
        tl.layers.ConvTranspose1d(4, 2, 2, output_padding=3, groups=4),
    ],
    ids=repr,
)
@pytest.mark.parametrize("batch", [1, 3])
def test_gradients_match_differences(layer, batch, backend):
    model = chain(("batch", 4, "time"), layer, dtype="float64", backend=backend)
    assert_gradients_match_differences(model, normal(batch, 4, 7, dtype="float64"))


def test_same_puts_the_odd_element_at_the_end_and_same_lower_at_the_start():
    x = np.array([[[1.0, 2.0, 4.0]]])
    for padding, expected in {"same": [3, 6, 4], "same_lower": [1, 3, 6], "valid": [3, 6]}.items():
        model = chain(("batch", 1, 3), tl.layers.Conv1d(1, 2, padding=padding, bias=False))
        model.parameters["l0.weight"] = 1
        assert model.predict(x).ravel().tolist() == expected


def test_recorded_cases(shared_data, backend):
    cases = golden_cases(shared_data, "conv2d")
    assert len(cases) == 16
    for case, arrays in cases:
        given = case["settings"]
        top, left, bottom, right = given["pads"]
        for padding in (given["padding"], ((top, bottom), (left, right))):
            layer = tl.layers.Conv2d(
                given["filters"],
                given["kernel"],
                given["stride"],
                padding,
                dilation=given["dilation"],
            )
            assert_matches_golden(layer, case, arrays, backend)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (("batch", 3, 8), {}, "height, width"),
        (("batch", 3, 2, 8), {}, "does not fit"),
        (("batch", 3, 8, 8), {"groups": 2}, "2 equal groups"),
        (("batch", 3, 8, 8), {"groups": 3}, "4 channels into 3"),
        (("batch", 3, 8, 8), {"stride": (1, 1, 1)}, "one stride"),
        (("batch", 3, 8, 8), {"padding": "full"}, "'same'"),
    ],
)
def test_mistakes_are_explained(shape, options, message):
    with pytest.raises(tl.UsageError, match=message):
        chain(shape, tl.layers.Conv2d(4, 3, **options))
