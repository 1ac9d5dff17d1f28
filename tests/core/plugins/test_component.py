"""Mistakes in making or defining a component raise Tapeloom's errors."""

import inspect

import attrs
import numpy as np
import pytest

import tapeloom as tl


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tl.layers.Dense(unit=3), "'unit'. The settings of Dense are: units, "),
        (lambda: tl.layers.LSTM(), "missing .* The settings of LSTM are: units, "),
        (lambda: tl.losses.MSE(*range(9)), "The settings of MSE are"),
        (lambda: attrs.evolve(tl.optimizers.Adam(), rate=1), "The settings of Adam are: lr, "),
    ],
)
def test_wrong_arguments_name_the_settings_and_are_still_a_type_error(make, words):
    with pytest.raises(tl.UsageError, match=words) as caught:
        make()
    assert isinstance(caught.value, TypeError)
    assert str(caught.value).count("The settings of") == 1


def test_a_type_error_in_the_authors_own_code_is_left_alone():
    @attrs.frozen
    class Mine(tl.Layer):
        size: int = 1

        def check(self):
            len(self.size)

    assert list(inspect.signature(Mine).parameters) == ["size"]
    with pytest.raises(TypeError, match=r"has no len\(\)$"):
        Mine()


@pytest.mark.parametrize(
    "use",
    [
        lambda: tl.Layer().forward(None),
        lambda: tl.Cell(2).step(None),
        lambda: tl.Composite().compose(),
        lambda: tl.Activation().forward(np, 0),
        lambda: tl.Optimizer().update(None),
        lambda: tl.Schedule().factor(0, {}),
        lambda: tl.Initializer().sample(None, ()),
        lambda: tl.Metric().measure(np, 0, 0),
    ],
)
def test_a_method_that_is_left_out_is_named(use):
    with pytest.raises(tl.TapeloomError, match="must define") as caught:
        use()
    assert isinstance(caught.value, NotImplementedError)


def test_an_activation_that_declares_parameters_is_warned_of():
    class Sine(tl.Activation):
        def parameters(self, x):
            return {"frequency": tl.Parameter((), 1.0)}

    with pytest.warns(tl.TapeloomWarning, match="Make it a tl.Layer"):
        Sine()


def test_a_serializer_can_read_back_what_it_writes(register, tmp_path):
    class Rereading(tl.Serializer):
        suffixes = (".twice",)

        def write(self, snapshot, file):
            file.write(b"ab")
            file.seek(0)
            file.write(file.read())

    register(serializers={"Rereading": Rereading})
    x = tl.Input("x", ("batch", 3))
    tl.save(tl.Model(x, tl.layers.Dense(1)(x)), tmp_path / "model.twice")
    assert (tmp_path / "model.twice").read_bytes() == b"abab"
