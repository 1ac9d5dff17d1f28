"""Each way to convolve against the layer's own code, whichever would be the fastest."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

pytest.importorskip("numba")
L = tl.layers


@pytest.fixture
def force(monkeypatch):
    """Choose the kernel with this `tile`, or for None the one on grids."""
    from tapeloom_plugins.backends.numba.kernels import convolution_costs

    def choose(tile):
        monkeypatch.setattr(
            convolution_costs, "time_of", lambda kernel, _: getattr(kernel, "tile", None) != tile
        )

    return choose


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("tile", "layer", "shape"),
    [
        (1, L.Conv1d(70, 5, stride=3, padding=7), (3, 9, 700)),
        (1, L.Conv1d(3, 3, padding="causal", dilation=4, bias=False), (50, 2, 5)),
        (1, L.Conv2d(9, (1, 2), stride=(3, 4), padding=5), (1, 40, 9, 11)),
        (1, L.Conv2d(17, 3, stride=2), (7, 33, 6, 4)),
        (1, L.Conv(8, (2, 3, 2), stride=(1, 2, 1), padding=1), (2, 3, 4, 7, 6)),
        (1, L.ConvTranspose2d(10, 4, stride=2, padding=1), (5, 12, 3, 6)),
        (1, L.ConvTranspose1d(9, 2, stride=5, output_padding=3, dilation=2), (2, 8, 9)),
        (4, L.Conv2d(18, 3, padding=1), (3, 21, 9, 7)),
        (4, L.Conv2d(16, 3, padding=(3, 1)), (1, 16, 45, 41)),
        (4, L.ConvTranspose2d(16, 3, padding=1), (5, 17, 2, 3)),
        (4, L.Conv1d(17, 3, padding=1), (2, 16, 30)),
        (2, L.Conv1d(16, 5, padding=2), (3, 19, 7)),
        (2, L.Conv2d(16, 5, padding=2), (2, 16, 5, 6)),
        (None, L.Conv2d(20, 3, padding=1), (3, 20, 2, 3)),
    ],
)
def test_each_way(agree, force, tile, layer, shape, threads):
    force(tile)
    layers = [layer, L.Activation("relu")][:threads]
    (kernel,) = agree(chain(shape, *layers, backend="numba", threads=threads), normal(*shape))
    assert getattr(kernel, "tile", None) == tile


@pytest.mark.parametrize("frozen", ["first", "second", "*.weight", "*.bias"])
def test_patches_with_some_gradients(force, frozen):
    force(1)
    x = tl.Input("x", (3, 9, 10))
    y = L.ConvTranspose1d(9, 3)(L.Conv1d(8, 3)(x, name="first"), name="second")
    fast, plain = (
        tl.Trainer(tl.Model(x, y, backend=name), "mse", plan=tl.Plan(freeze=frozen)).gradients(
            normal(*x.shape), normal(*x.shape, seed=1)
        )[1]
        for name in ("numba", "numpy")
    )
    for name, expected in plain.items():
        np.testing.assert_allclose(fast[name], expected, atol=1e-6, err_msg=name)


def test_winograd_is_chosen_for_many_channels_and_rounds_little(agree):
    shape, layer = (4, 64, 16, 16), L.Conv2d(64, 3, padding=1)
    fast, plain = (chain(shape, layer, backend=name) for name in ("numba", "numpy"))
    assert agree(fast, normal(*shape))[0].tile == 4
    np.testing.assert_allclose(*(m.predict(normal(*shape)) for m in (fast, plain)), atol=2e-5)
