"""Files and reports hold no path, line or exact target of the training data."""

import pickle
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from release.cases import RELEASES

import tapeloom as tl
from tapeloom.extend import read_snapshot
from tapeloom_plugins.tools.file_commands.convert import convert

pytest.importorskip("pandas")
PAY = np.random.default_rng(0).uniform(30_000, 90_000, 200).round(2)
NOTE = "alice/pay.csv, line 202: left out totals or notes: 'Note: Bloggs is ill'."


def leaks(metadata):
    with np.printoptions(threshold=10**6, suppress=True):
        text = repr(metadata)
    return [secret for secret in ("alice", "Bloggs", *map(str, PAY)) if secret in text]


def table_model(path, run):
    return tl.tasks.TableModel.train(path, "pay", run=run, max_steps=2, backend="numpy").model


def forecaster(path, run):
    model = tl.tasks.Forecaster(2, window=4, units=2, target="pay", backend="numpy")
    model.fit(path, checkpoints=run, max_steps=2)
    assert model.evaluation.notes and b"alice" not in pickle.dumps(model)
    return model.model


@pytest.mark.parametrize("train", [table_model, forecaster])
def test_only_a_run_folder_keeps_rows_and_notes_are_only_told(train, tmp_path, caplog):
    rows = "".join(f"{row % 7},{pay}\n" for row, pay in enumerate(PAY))
    (path := tmp_path / "alice.csv").write_text(f"grade,pay\n{rows}\nNote: Bloggs is ill\n")
    model = train(path, tmp_path / "run")
    assert [(each.levelname, "Bloggs" in each.message) for each in caplog.records] == [
        ("WARNING", True)
    ]
    in_run = leaks(read_snapshot(tmp_path / "run")["metadata"])
    assert len(in_run) >= 20 and not {"alice", "Bloggs"} & set(in_run)
    for name in ("a.tape", "a.npz", "a.safetensors"):
        tl.save(model, tmp_path / name)
        stored = read_snapshot(tmp_path / name)["metadata"]
        assert not leaks(stored) and "scores" in stored["report"]
    assert leaks(model.metadata) and not leaks(pickle.loads(pickle.dumps(model)).metadata)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize(("name", "card"), [("regression", "scatter"), ("forecast", "forecast")])
def test_an_old_run_is_converted_without_its_rows(release, name, card, tmp_path):
    run = shutil.copytree(release / "runs" / name, tmp_path / "run")
    CliRunner().invoke(convert, [str(run), str(tmp_path / "a.tape")], catch_exceptions=False)
    old, new = (read_snapshot(path)["metadata"] for path in (run, tmp_path / "a.tape"))
    assert {card, "notes"} <= set(old["report"]) and list(new["report"]) == ["scores"]
    if name == "forecast":
        (before,), (after,) = (each[name]["recipe"]["latest"].values() for each in (old, new))
        assert before[0] == after[0] and before[1] != after[1]


def test_the_report_of_an_old_run_quotes_no_note(tmp_path):
    pytest.importorskip("matplotlib")
    trainer = tl.load_trainer(min(RELEASES) / "runs" / "regression", backend="numpy", threads=1)
    trainer.model.metadata["report"]["notes"] = [NOTE]
    (tmp_path / "run").mkdir()
    tl.save(trainer, tmp_path / "run")
    assert leaks(read_snapshot(tmp_path / "run")["metadata"])
    page = tl.tasks.write_report(tmp_path / "run").read_text("utf-8")
    assert "Predicted against actual" in page and "alice" not in page and "Bloggs" not in page
