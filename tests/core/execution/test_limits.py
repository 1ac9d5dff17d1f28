import numpy as np
import pytest

import tapeloom as tl
from support import chain


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", np.uint64(2**63 + 5)), ("uint64", -1), (None, 1e300)]
)
def test_an_input_that_its_dtype_cannot_hold_is_refused(dtype, value):
    model = chain(("batch", "time", 1), tl.layers.Identity(), input_dtype=dtype, backend="numpy")
    fine, stream = np.full((1, 1), 3, np.asarray(value).dtype), model.stream()
    assert stream.step(fine) == 3
    for run, data in ((model.predict, [[[value]]]), (stream.step, np.array([[value]]))):
        with pytest.raises(tl.UsageError, match="cannot hold"):
            run(data)


def test_a_complex_parameter_is_refused():
    x = tl.Input("x", ("batch", 1))
    with pytest.raises(tl.UsageError, match="real numbers"):
        tl.Model(x, x * tl.Parameter((1,), np.array([3 + 4j])), backend="numpy")


@pytest.mark.parametrize("layer", [tl.layers.Conv1d(8, 3), tl.layers.BatchNorm()])
def test_time_in_place_of_the_channels_is_pointed_out(layer):
    with pytest.raises(tl.UsageError, match="If it is time, move the channels"):
        chain(("batch", "time", 6), layer)
