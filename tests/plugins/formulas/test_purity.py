"""Where no gradient is needed, a forward pass that reaches outside itself runs as written."""

import math

import attrs
import numpy as np
import pytest

import tapeloom as tl
from tapeloom_plugins.formulas.purity import is_self_contained

HALF = 0.5
controls = {"gain": 1.0}
level = 1.0


def halved(x):
    return x * HALF


def announced(x):
    print("called")  # noqa: T201
    return x


@attrs.frozen
class Calls(tl.Layer):
    name: str

    def forward(self, call):
        call.output[...] = FUNCTIONS[self.name](call.input)


FUNCTIONS = {"halved": halved}


@attrs.frozen
class Pure(tl.Layer):
    power: float = 2.0

    def _scaled(self, x):
        return halved(x) ** self.power / math.pi

    def forward(self, call):
        call.output[...] = sum(np.tanh(self._scaled(call.input)) for _ in range(2))


@attrs.frozen
class Gain(tl.Layer):
    def forward(self, call):
        call.output[...] = call.input * controls["gain"]


@attrs.frozen
class Level(tl.Layer):
    def forward(self, call):
        call.output[...] = call.input * level


@attrs.frozen
class Loud(tl.Layer):
    def forward(self, call):
        call.output[...] = announced(call.input)


@attrs.frozen
class Counted(tl.Layer):
    shapes = []  # noqa: RUF012

    def forward(self, call):
        self.shapes.append(call.input.shape)
        call.output[...] = call.input


@pytest.mark.parametrize("layer", [Pure(), tl.layers.LayerNorm()])
def test_plain_maths_is_self_contained(layer):
    assert is_self_contained(layer)


@pytest.mark.parametrize("layer", [Gain(), Level(), Loud(), Counted(), Calls("halved")])
def test_state_outside_the_call_is_seen(layer):
    assert not is_self_contained(layer)


def test_prediction_runs_such_a_layer_once_for_each_call(backend, monkeypatch):
    x, ones = tl.Input("x", ("batch", 2)), np.ones((1, 2), "float32")
    model = tl.Model(x, Counted()(Gain()(x)), backend=backend)
    Counted.shapes.clear()
    for gain in (2.0, 3.0, 4.0):
        monkeypatch.setitem(controls, "gain", gain)
        np.testing.assert_array_equal(model.predict(ones), gain * ones)
    assert len(Counted.shapes) == 3
