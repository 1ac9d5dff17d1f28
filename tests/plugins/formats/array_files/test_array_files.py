import contextlib
import io
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.checkpoints import flip, rich_fit, rich_trainer, small_trainer, state
from tapeloom.extend import reader_for, write_snapshot


@pytest.fixture(params=["npz", "safetensors"])
def path(request, tmp_path):
    if request.param == "safetensors":
        pytest.importorskip("safetensors", reason="the safetensors extra is not installed")
    return tmp_path / f"a.{request.param}"


def read_with_its_own_library(path):
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    return pytest.importorskip("safetensors.numpy").load_file(path)


def test_a_file_is_the_weights_for_use_and_loads_as_the_model(path):
    trainer = rich_fit(rich_trainer(), 7)
    trainer.model.metadata.update(labels=np.array(["a", "b"]), key={1: (2**80, b"x")})
    tl.save(trainer, path)
    best, arrays = trainer.best_model(), read_with_its_own_library(path)
    assert arrays.keys() == best.parameters.keys()
    for name, array in reader_for(path).outline(path)["parameters"].items():
        np.testing.assert_array_equal(arrays[name], best.parameters[name])
        assert (array.shape, array.dtype) == (arrays[name].shape, np.float32)
    assert state(tl.load(path, backend="numpy")) == state(best)
    with pytest.raises(tl.FileError, match="no training state"):
        tl.load_trainer(path)


def test_large_metadata_and_streams_come_back(path):
    model = rich_trainer().model
    model.metadata["table"] = normal(30_000)
    (stream := model.stream()).step(normal(2, 3))
    tl.save(stream, path)
    assert state(tl.load_stream(path, backend="numpy")) == state(stream)


def test_strided_arrays_and_scalars_are_written_as_they_read(path):
    weights = {"w": normal(3, 4).T, "s": np.array(2.0)}
    write_snapshot({"version": 1, "parameters": weights}, path)
    for name, array in read_with_its_own_library(path).items():
        np.testing.assert_array_equal(array, weights[name], strict=True)


def test_our_own_names_are_never_remapped(path):
    tl.save(small_trainer().model, path)
    x = tl.Input("x", ("batch", 3))
    other = tl.Model(x, tl.layers.Dense(4)(x, name="other"), backend="numpy")
    with pytest.raises(tl.UsageError, match="do not fit"):
        tl.load_weights(other, path, partial=True)


def test_bare_weights_load_into_a_model_but_not_as_one(tmp_path):
    source, model = small_trainer(seed=1).model, small_trainer().model
    wide = {name: array.astype(">f8") for name, array in source.parameters.items()}
    np.savez_compressed(tmp_path / "a.npz", **wide)
    tl.load_weights(model, tmp_path / "a.npz")
    np.testing.assert_array_equal(model.parameters.flat, source.parameters.flat)
    with pytest.raises(tl.FileError, match="no graph"):
        tl.load(tmp_path / "a.npz")


@pytest.mark.parametrize(("bias", "message"), [([None] * 2, "pickle"), (["a"] * 2, "real numbers")])
def test_arrays_that_are_not_numbers_are_refused_before_any_is_copied(tmp_path, bias, message):
    np.savez(tmp_path / "a.npz", **{**small_trainer(seed=1).model.parameters, "l1.bias": bias})
    model = small_trainer().model
    with pytest.raises(tl.FileError, match=message):
        tl.load_weights(model, tmp_path / "a.npz")
    assert state(model) == state(small_trainer().model)


def test_an_npz_that_claims_a_huge_array_is_refused_without_allocating(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**28,)}
    np.lib.format.write_array_header_1_0(header, claim)
    model = small_trainer().model
    for lie in (0, 2**30):
        with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("w.npy", header.getvalue())
            archive.filelist[0].file_size += lie
        tracemalloc.start()
        with pytest.raises(tl.FileError, match="claims"):
            tl.load_weights(model, tmp_path / "a.npz")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5e6


def test_damage_to_an_npz_array_is_detected(tmp_path):
    model = chain(("batch", 50), tl.layers.Dense(50), backend="numpy")
    tl.save(model, tmp_path / "a.npz")
    flip(tmp_path / "a.npz", 1000)
    with pytest.raises(tl.FileError, match=r"damaged.*l0\.weight"):
        tl.load(tmp_path / "a.npz")


def test_changed_and_shortened_files_give_only_our_errors(path):
    tl.save(small_trainer().model, path)
    data, chance = path.read_bytes(), random.Random(0)
    for _ in range(200):
        at = chance.randrange(len(data))
        path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        with contextlib.suppress(tl.FileError):
            tl.load(path, backend="numpy")
        path.write_bytes(data[:at])
        with pytest.raises(tl.FileError):
            tl.load(path, backend="numpy")
