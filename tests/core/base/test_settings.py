"""One declaration gives validation, repr and saved form."""

from typing import Literal

import attrs
import numpy as np
import pytest

import tapeloom as tl
from tapeloom.extend import describe, rebuild


@attrs.frozen
class Settings(tl.Layer):
    units: tl.Positive[int] = 1
    rate: tl.Fraction = 0.0
    sizes: tuple[tl.NonNegative[int], ...] | None = None
    mode: Literal["sum", "mean"] = "sum"
    bias: bool = True
    activation: tl.Activation = "tanh"
    cache: int = attrs.field(default=0, init=False, repr=False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"units": 0}, "Settings's units must be a whole number above 0, but got 0"),
        ({"units": 2.0}, "a whole number"),
        ({"units": True}, "a whole number"),
        ({"rate": 1}, "from 0 to below 1"),
        ({"rate": np.nan}, "from 0 to below 1"),
        ({"sizes": (1, -1)}, "a sequence, each a whole number of 0 or more, or None"),
        ({"mode": "max"}, "'sum' or 'mean'"),
        ({"bias": "no"}, "True or False"),
        ({"activation": "rleu"}, "Did you mean 'ReLU'"),
    ],
)
def test_a_bad_setting_says_what_was_expected(settings, words):
    with pytest.raises(tl.UsageError, match=words):
        Settings(**settings)


def test_settings_become_plain_and_come_back_from_their_saved_form(register):
    register(layers={"Settings": Settings})
    layer = Settings(np.int64(2), 0, np.array([1, 2]), bias=np.False_)
    assert repr(layer) == (
        "Settings(units=2, rate=0.0, sizes=(1, 2), mode='sum', bias=False, activation=Tanh())"
    )
    assert rebuild(describe(layer)) == layer


def test_a_saved_setting_that_is_gone_is_named(register):
    register(layers={"Settings": Settings})
    saved = describe(Settings()) | {"settings": {"width": 2}}
    with pytest.raises(tl.UsageError, match=r"'width'.*are: units, .*, activation\.$"):
        rebuild(saved)
