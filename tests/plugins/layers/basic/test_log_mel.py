import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.streaming import exported, pieces

SOUND = normal(2, 1000).astype("float32")


def model_of(*settings, **options):
    x = tl.Input("x", ("batch", "time"))
    return tl.Model(x, tl.layers.LogMel(*settings, **options)(x), backend="numpy")


@pytest.mark.parametrize(
    ("window", "hop", "low", "high"), [(240, 80, 0, None), (64, 50, 300, 3400)]
)
def test_it_is_pytorch_s_spectrogram_in_htk_s_bands(window, hop, low, high):
    torch = pytest.importorskip("torch")
    padded = torch.nn.functional.pad(torch.tensor(SOUND), (window - hop, 0))
    spectrum = torch.stft(
        padded, window, hop, window=torch.hann_window(window), center=False, return_complex=True
    )
    mels = np.linspace(*(2595 * np.log10(1 + hertz / 700) for hertz in (low, high or 4000)), 14)
    edges, hertz = 700 * (10 ** (mels / 2595) - 1), np.linspace(0, 4000, window // 2 + 1)[:, None]
    rising, falling = (
        (hertz - edges[:-2]) / np.diff(edges)[:-1],
        (edges[2:] - hertz) / np.diff(edges)[1:],
    )
    bands = spectrum.abs().square().numpy().swapaxes(1, 2) @ np.minimum(rising, falling).clip(0)
    got = model_of(8000, window, hop, 12, low=low, high=high).predict(SOUND)
    np.testing.assert_allclose(got, np.log(bands + 1e-6), atol=1e-4)


def test_it_streams_and_exports(tmp_path):
    model = model_of(8000, 240, 80, 24)
    stream, whole = model.stream(), model.predict(SOUND)
    chunks = [stream.feed(piece) for piece in pieces(SOUND, [1, 79, 80, 333])]
    assert [chunk.shape[1] for chunk in chunks] == [0, 0, 1, 3, 8]
    np.testing.assert_allclose(np.concatenate(chunks, 1), whole, atol=1e-4)
    np.testing.assert_allclose(
        exported(model, SOUND[:, :960], [80, 400], tmp_path), whole, atol=1e-4
    )


def test_a_gradient_passes_through_it_even_in_silence():
    x, gain = tl.Input("x", ("batch", "time")), tl.Parameter((), 1.0, name="gain")
    model = tl.Model(x, tl.layers.LogMel(8000, 64, 32, 8)(gain * x), backend="numpy")
    sound = np.concatenate([SOUND[:, :320], np.zeros((2, 352))], 1)
    # Each of the 11 frames with sound in them is 2·log(gain) plus a constant.
    gradient = tl.Trainer(model, "value").gradients(sound)[1]["gain"]
    assert gradient == pytest.approx(2 * 11 / 21, rel=1e-3)


def test_bands_that_would_be_empty_are_refused():
    with pytest.raises(tl.UsageError, match="fewer bands"):
        tl.layers.LogMel(8000, 32, 16, 40)
