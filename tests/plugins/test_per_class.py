import attrs
import pytest

import tapeloom as tl
from tapeloom_plugins.per_class import find_for_class


def layer():
    return attrs.frozen(type("Thing", (tl.Layer,), {}))


def found(provider, name="Thing"):
    return find_for_class("kernels", provider, name)


def test_a_bare_name_reaches_another_package_only_while_one_has_the_class(register):
    register("first", layers={"Thing": layer()})
    register("extras", kernels={"Thing": "extra"})
    assert found("first") == "extra"
    register("second", layers={"Thing": layer()})
    assert found("first") is found("second") is None


def test_a_package_keeps_its_kernel_for_its_own_class(register):
    register("first", layers={"Thing": layer()}, kernels={"Thing": "own"})
    register("second", layers={"Thing": layer()})
    register("extras", kernels={"first/Thing": "extra"})
    assert (found("first"), found("second")) == ("own", None)


def test_a_full_key_picks_one_package(register):
    register("my-first", layers={"Thing": layer()})
    register("second", layers={"Thing": layer()})
    register("extras", kernels={"My_First/Thing": "extra"})
    assert (found("my-first"), found("second")) == ("extra", None)


def test_built_ins_and_third_parties_never_share(register):
    register("first", layers={"Dense": layer()})
    assert found("first", "Dense") is None
    register("extras", kernels={"Flatten": "extra", "tapeloom/Flatten": "extra"})
    assert found("tapeloom", "Flatten") is None


def test_two_offers_from_outside_are_an_error_that_names_both(register):
    register("first", layers={"Thing": layer()})
    register("left", kernels={"Thing": "one"})
    register("right", kernels={"first/Thing": "another"})
    with pytest.raises(tl.PluginError, match=r"from left and .* from right"):
        found("first")
