import pytest
from click.testing import CliRunner

import tapeloom as tl
from support.training import mlp, regression
from tapeloom_plugins.command_line.program import program
from tapeloom_plugins.formats.runs.outputs import check_output


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = tl.Trainer(mlp(backend="numpy"), "mse")
    trainer.fit(regression(), max_steps=1, checkpoints="run")
    tl.save(trainer, "model.tape")
    return tmp_path / "run"


@pytest.mark.parametrize(
    "line",
    [
        "convert run,",
        "convert ,out.tape",
        "inspect ",
        "verify ",
        "report ",
        "report run,--out,",
        "finetune model.tape,--prepare-only,--out,",
        "finetune model.tape,--prepare-only,--out,out.tape,--run,",
    ],
)
def test_an_empty_path_is_not_the_working_folder(run, line):
    result = CliRunner().invoke(program, line.replace(" ", ",").split(","))
    assert result.exit_code == 2 and "The path is empty" in result.stderr
    assert sorted(path.name for path in run.parent.iterdir()) == ["model.tape", "run"]


@pytest.mark.parametrize("name", ["v000001.tape", "v000009.tape"])
@pytest.mark.parametrize(
    "line",
    [
        "convert model.tape",
        "finetune model.tape --prepare-only --out",
        "forecast retrain model.tape rows.csv --out",
    ],
)
def test_no_command_writes_a_checkpoint_into_a_run(run, line, name):
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(tl.UsageError, match="a run's checkpoint"):
        CliRunner().invoke(program, [*line.split(), f"run/{name}"], catch_exceptions=False)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_an_output_is_checked_without_leaving_a_file(run):
    for path, own in [("no/m.tape", None), ("run", None), ("new.tape", "new.tape")]:
        with pytest.raises(tl.FileError, match="in a folder that exists"):
            check_output(path, own)
    check_output("run/model.tape")
    check_output("v000001.tape")
    assert sorted(path.name for path in run.parent.iterdir()) == ["model.tape", "run"]
