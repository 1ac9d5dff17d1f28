"""Damaged and inconsistent `.net` files."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.recur import make_net, write_net
from tapeloom_plugins.formats.recur.container import read_records


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("save_format_version", 11, "version 11 of recur, newer"),
        ("save_format_version", -1, "whole number"),
        ("save_format_version", b"\x0a", "should have 4 bytes, but has 1"),
        ("save_format_version", None, "or missing, yet it has the key net."),
        ("net.hidden_size", 2**31 - 1, "net.i_size should be"),
        ("net.input_size", -3, "1 or more, but is -3"),
        ("net.ho_weights", None, "lacks the key net.ho_weights"),
        ("net.ho_weights", np.zeros(31, "<f4"), "hold 32 numbers, not 31"),
        ("net.ho_weights", np.full(32, np.nan, "<f4"), "NaN"),
        ("net.activation", 6, "from 1 to 5"),
        ("bptt.depth", 0, "bptt.depth"),
        ("bptt.depth", 2**30, "bptt.depth"),
        ("bptt.index", 9, "bptt.index"),
        ("bptt.learn_rate", float("inf"), "bptt.learn_rate"),
        ("bottom_layer.output_size", 4, "should be 3, not 4"),
        ("bottom_layer.weights", None, "lacks the key bottom_layer.weights"),
    ],
)
def test_a_wrong_value_is_named(key, value, message, tmp_path):
    path = write_net(tmp_path / "a.net", make_net(bottom=2) | {key: value})
    with pytest.raises(tl.FileError, match=f"a.net.*{message}"):
        tl.load(path)


def test_every_truncation_and_any_extension_is_refused(tmp_path):
    data = write_net(tmp_path / "a.net", make_net()).read_bytes()
    for damaged in (*(data[:size] for size in range(len(data))), data + b"\0"):
        with pytest.raises(tl.FileError, match="cut short"):
            read_records(damaged)


def test_a_changed_key_is_refused_and_not_taken_for_an_absent_one(tmp_path):
    path = write_net(tmp_path / "a.net", make_net(6, bias=0, units=5))
    path.write_bytes(path.read_bytes().replace(b"net.bias", b"net.bies"))
    with pytest.raises(tl.FileError, match="do not match its keys"):
        tl.load(path)


def survives(path):
    """Return whether the file loads. If so it must run; if not, the error must be ours."""
    try:
        model = tl.load(path, backend="numpy")
    except tl.FileError:
        return False
    with np.errstate(all="ignore"):
        assert model.predict(normal(1, 3, model.graph.inputs[0].shape[2])).shape[:2] == (1, 3)
    return True


NETS = [make_net(0), make_net(4, bottom=2), make_net(7, clockwork_cycles=2), make_net(bottom=2)]


def test_fuzzed_bytes(tmp_path):
    random, results = np.random.default_rng(0), []
    for net in NETS * 100:
        data = bytearray(write_net(tmp_path / "a.net", net).read_bytes())
        for at in random.integers(random.choice([0, 2048]), len(data), random.integers(1, 4)):
            data[at] ^= random.integers(1, 256)
        (tmp_path / "a.net").write_bytes(data)
        results.append(survives(tmp_path / "a.net"))
    assert 0 < sum(results) < len(results)


def test_fuzzed_values_in_a_sound_container(tmp_path):
    random, results = np.random.default_rng(1), []
    values = [None, b"", bytes(7), -1, 0, 1, 2, 4, 9, 2**31 - 1, -(2**31), 1e-44, 3e38, np.nan]
    for net in NETS * 100:
        keys = random.choice([*net, "net.metadata", "net.clock_rates", "bptt.ih_momentum"], 2)
        changes = {
            key: values[random.integers(len(values))] for key in keys[: random.integers(1, 3)]
        }
        results.append(survives(write_net(tmp_path / "a.net", net | changes)))
    assert 0 < sum(results) < len(results)
