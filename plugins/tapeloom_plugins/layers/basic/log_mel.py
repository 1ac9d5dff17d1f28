"""The log-mel spectrogram."""

from typing import Any

import attrs
import numpy as np

import tapeloom as tl


@attrs.frozen
class LogMel(tl.Composite):
    """Sound, (batch, time), as the logarithm of its power in mel bands, (batch, frames, bands).

    Frame f ends at sample (f + 1)·hop, and zeros come before the sound's start. So it is causal,
    and has time // hop frames. Each is weighted by a periodic Hann window. The bands are triangles
    of height 1 on HTK's scale, mel = 2595·log₁₀(1 + Hz/700).

    Attributes:
        rate: Samples a second.
        window: Samples in a frame.
        hop: Samples from one frame to the next.
        bands: How many there are, between `low` and `high`.
        low: In Hz.
        high: In Hz, by default half the rate.
        floor: What is added to the power before the logarithm, so that silence is finite.
    """

    rate: tl.Positive[int]
    window: tl.Positive[int]
    hop: tl.Positive[int]
    bands: tl.Positive[int]
    low: tl.NonNegative[float] = attrs.field(default=0.0, kw_only=True)
    high: tl.Positive[float] | None = attrs.field(default=None, kw_only=True)
    floor: tl.Positive[float] = attrs.field(default=1e-6, kw_only=True)

    def check(self) -> None:
        if not self.low < (self.high or self.rate / 2) <= self.rate / 2:
            raise tl.UsageError(
                f"LogMel expects low < high ≤ {self.rate / 2:g} Hz, half the rate, but got "
                f"{self.low:g} and {self.high}."
            )
        if empty := int((self._filters().sum(0) == 0).sum()):
            raise tl.UsageError(
                f"{empty} of LogMel's {self.bands} bands lie between the frequencies of a window "
                f"of {self.window} samples. Use fewer bands, or a longer window."
            )

    def _filters(self) -> tl.Array:
        """Return each frequency's weight in each band."""
        low, high = (np.log1p(hertz / 700) for hertz in (self.low, self.high or self.rate / 2))
        edges = 700 * np.expm1(np.linspace(low, high, self.bands + 2))
        hertz = np.fft.rfftfreq(self.window, 1 / self.rate)
        triangles = [np.interp(hertz, edges[at : at + 3], [0, 1, 0]) for at in range(self.bands)]
        return np.stack(triangles, 1)

    def compose(self, sound: tl.Tensor) -> tl.Tensor:
        if sound.ndim < 2 or sound.shape[-1] == 1 != self.hop:
            raise tl.UsageError(
                f"LogMel expects sound of shape (batch, time), but got {sound.shape}."
            )
        padded = tl.layers.Pad((self.window - self.hop, 0), -1)(sound, name="earlier")
        frames = tl.layers.Windows(self.window, self.hop)(padded, name="frames")
        spectrum: Any = np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])  # type: ignore[arg-type]
        return np.log((spectrum.real**2 + spectrum.imag**2) @ self._filters() + self.floor)  # type: ignore[no-any-return]
