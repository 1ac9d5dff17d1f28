import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.references import assert_matches_torch

L = tl.layers


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (1, 3), (2, 2), (4, 1)])
@pytest.mark.parametrize("length", [1, 8, 9])
def test_it_is_pytorchs_with_only_the_start_padded(stride, dilation, length, torch):
    functions, before = torch.nn.functional, (2 * dilation, 0)
    steps = {"stride": stride, "dilation": dilation}

    def transposed(x, weight, bias):
        whole = functions.pad(functions.conv_transpose1d(x, weight, **steps), (0, stride))
        return whole[..., : length * stride] + bias[:, None]

    references = {
        L.Conv1d(3, 3, padding="causal", **steps): lambda x, **given: functions.conv1d(
            functions.pad(x, before), **given, **steps
        ),
        L.MaxPool1d(3, padding="causal", **steps): lambda x: functions.max_pool1d(
            functions.pad(x, before, value=-np.inf), 3, **steps
        ),
        L.ConvTranspose1d(3, 3, padding="causal", **steps): transposed,
    }
    for layer, reference in references.items():
        assert_matches_torch(torch, layer, (2, 4, length), reference)


LAYERS = [
    L.Conv1d(3, 3, padding="causal", dilation=2),
    L.Conv1d(3, 3, padding="causal", stride=2),
    L.ConvTranspose1d(3, 5, padding="causal", stride=2),
    L.MaxPool1d(3, 1, "causal", dilation=2),
    L.AveragePool1d(4, 2, "causal", count_include_pad=False),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_later_steps_change_nothing_before_them(layer, backend):
    model, x = chain(("batch", 4, "time"), layer, backend=backend), normal(2, 4, 11)
    for length in (1, 4, 7):
        start = model.predict(x[..., :length])
        np.testing.assert_allclose(start, model.predict(x)[..., : start.shape[2]], atol=1e-6)


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_it_exports_for_any_length(layer):
    from support.onnx_exports import assert_exports

    x = tl.Input("x", ("batch", 4, "time"))
    assert_exports(x, layer(x), *(normal(2, 4, length) for length in (1, 6, 7)))
