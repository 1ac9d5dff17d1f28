"""No save replaces a run's checkpoint, and no job the file that it reads."""

import shutil

import pytest

import tapeloom as tl
from support import normal
from support.checkpoints import small_fit, small_trainer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("options", [{}, {"backup": True}, {"format": "Npz"}])
@pytest.mark.parametrize("name", ["v000001.tape", "v000009.tape"])
def test_a_save_cannot_take_a_checkpoints_name(tmp_path, name, options):
    trainer = small_fit(small_trainer(), tmp_path, 1)
    before = contents(tmp_path)
    with pytest.raises(tl.UsageError, match="only that run may write"):
        tl.save(trainer.model, tmp_path / name, **options)
    assert contents(tmp_path) == before


def test_a_checkpoint_is_known_by_its_content_outside_its_folder(tmp_path):
    model = small_fit(small_trainer(), tmp_path / "run", 1).model
    copy = shutil.copy(tmp_path / "run" / "v000001.tape", tmp_path)
    with pytest.raises(tl.UsageError, match="only that run may write"):
        tl.save(model, copy)
    for _ in range(2):  # A user's own numbered file is no checkpoint.
        tl.save(model, tmp_path / "v000002.tape")


def test_finetuning_never_replaces_its_model(tmp_path):
    x = tl.Input("x", ("batch", 1))
    tl.save(tl.Model(x, tl.layers.Dense(1)(x)), path := tmp_path / "m.tape")
    before, data = contents(tmp_path), (normal(4, 1), normal(4, 1))
    with pytest.raises(tl.UsageError, match="would overwrite"):
        tl.tasks.finetune(str(path), data, "mse", out=tmp_path / ".." / tmp_path.name / "m.tape")
    assert contents(tmp_path) == before


def test_write_back_replaces_its_original_only_with_a_backup(tmp_path):
    pytest.importorskip("onnx")
    tl.save(small_trainer().model, path := tmp_path / "m.onnx")
    before, model = path.read_bytes(), tl.load(path)
    model.parameters.flat[...] = 1
    with pytest.raises(tl.UsageError, match="would overwrite"):
        tl.save(model, path, into=path)
    tl.save(model, path, into=path, backup=True)
    assert (tmp_path / "m.onnx.bak").read_bytes() == before != path.read_bytes()
