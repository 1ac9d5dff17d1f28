"""An array file that Tapeloom wrote gives the weights that it was written with, or an error."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain
from tapeloom.extend import read_snapshot


def new_model():
    return chain(("batch", 2), tl.layers.Dense(2), backend="numpy")


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_no_changed_byte_gives_other_weights(tmp_path, suffix):
    pytest.importorskip("safetensors" if suffix == "safetensors" else "numpy")
    tl.save(model := new_model(), path := tmp_path / f"m.{suffix}")
    sound = path.read_bytes()
    for position in range(len(sound)):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 0xF]) + sound[position + 1 :])
        try:
            found = read_snapshot(path)["parameters"]
        except tl.FileError:
            continue
        for name, array in found.items():
            np.testing.assert_array_equal(array, model.parameters[name], strict=True)


def test_a_tensor_that_was_replaced_under_our_note_is_named(tmp_path):
    library = pytest.importorskip("safetensors.numpy")
    tl.save(new_model(), path := tmp_path / "m.safetensors")
    with pytest.importorskip("safetensors").safe_open(path, "np") as file:
        note = file.metadata()
    edited = library.load_file(path) | {"l0.bias": np.ones(2, "float32")}
    library.save_file(edited, path, note)
    with pytest.raises(tl.FileError, match=r"'l0\.bias' does not match its checksum"):
        tl.load_weights(new_model(), path)
    assert len(tl.load_weights(new_model(), edited).loaded) == 2
