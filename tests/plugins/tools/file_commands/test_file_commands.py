import json
from typing import ClassVar

import attrs
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support import run_command
from support.checkpoints import (
    DATA,
    exactly,
    flip,
    put_together,
    small_fit,
    small_trainer,
    state,
    take_apart,
)
from tapeloom.extend import read_snapshot
from tapeloom_plugins.command_line.program import program


def invoke(*arguments):
    result = CliRunner().invoke(program, list(map(str, arguments)))
    assert isinstance(result.exception, tl.TapeloomError | SystemExit | None), result.exception
    return result


@pytest.fixture
def run(tmp_path):
    trainer = small_trainer(plan=tl.Plan(freeze="l0"))
    trainer.model.metadata["note\x1b[2J"] = DATA[0]
    small_fit(trainer, tmp_path / "run", 6, validation=DATA)
    return tmp_path / "run"


def test_inspect_shows_the_model_and_the_run(run):
    text = invoke("inspect", run).stdout
    for expected in ("Dense(units=4", "26, of which 10 are trainable", "Adam(lr=0.001", "(12, 3)"):
        assert expected in text
    assert "\x1b" not in text
    report = json.loads(invoke("inspect", run, "--version", 1, "--json").stdout)
    assert [p["name"] for p in report["parameters"] if p["trainable"]] == ["l1.weight", "l1.bias"]
    assert (report["training"]["steps"], report["parameter_count"]) == (3, 26)


def test_inspect_reads_only_the_index_and_needs_no_plugin(run):
    body, index = take_apart((path := run / "v000002.tape").read_bytes())
    index["snapshot"]["graph"]["nodes"][0]["layer"].update(provider="acme", name="Wave")
    path.write_bytes(put_together(body, index))
    assert "is undamaged, but" in invoke("verify", path).stdout
    path.write_bytes(put_together(body[:11] + bytes(len(body) - 11), index))
    result = invoke("inspect", path)
    assert result.exit_code == 0
    assert "Wave (layers) needs the distribution 'acme'" in result.stdout


def test_inspect_reports_problems_and_fails(tmp_path, register):
    class Odd(tl.Serializer):
        suffixes = (".odd",)

        def outline(self, path):
            return {"problems": ["No such operator: Spin."]}

    register(serializers={"Odd": Odd})
    (tmp_path / "a.odd").write_text("?")
    result = invoke("inspect", tmp_path / "a.odd", "--json")
    assert json.loads(result.stdout)["problems"] == ["No such operator: Spin."]
    assert "Spin" in str(result.exception)


def test_verify_names_the_damaged_file_and_part(run):
    assert json.loads(invoke("verify", run, "--json").stdout)["sound"]
    flip(run / "v000001.tape", 64)
    result = run_command("verify", run, check=False)
    assert result.returncode == 1
    assert "v000001.tape is damaged: the tensor parameters['l0.weight']" in result.stderr
    assert "v000002.tape is OK" in result.stdout


def test_verify_fails_on_nonsense_with_valid_checksums_and_on_nothing(run, tmp_path):
    body, index = take_apart((path := run / "v000002.tape").read_bytes())
    index["snapshot"]["trainer"]["progress"]["steps"] = -1
    path.write_bytes(put_together(body, index))
    assert "steps must be" in str(invoke("verify", path).exception)
    assert "No such file" in str(invoke("verify", tmp_path / "absent").exception)
    assert "no checkpoint" in str(invoke("verify", tmp_path).exception)


def test_convert_goes_through_the_formats(run, tmp_path):
    whole, arrays, back, lean = (tmp_path / n for n in ("a.tape", "b.npz", "c.tape", "d.tape"))
    for source, target in ((run, whole), (whole, arrays), (arrays, back)):
        assert invoke("convert", source, target).exit_code == 0
    invoke("convert", run, lean, "--model-only")
    assert state(tl.load_trainer(whole, backend="numpy")) == state(
        tl.load_trainer(run, backend="numpy")
    )
    for path in (back, lean):
        assert exactly(read_snapshot(path)) == state(tl.load(run, backend="numpy"))


def test_verify_promises_less_of_other_formats(run, tmp_path):
    invoke("convert", run, tmp_path / "a.npz")
    assert "Only a .tape file" in invoke("verify", tmp_path / "a.npz").stdout
    assert "Only a .tape file" not in invoke("verify", run).stdout


def test_convert_never_changes_its_source(run, tmp_path):
    before = (path := run / "v000001.tape").read_bytes()
    for arguments in (
        (path, path),
        (path, run / ".." / "run" / path.name),
        (run, path),
        (run / "v000002.tape", path, "--into", path),
    ):
        assert "would overwrite" in str(invoke("convert", *arguments).exception)
    assert "'into' does not apply" in str(
        invoke("convert", run, tmp_path / "a.tape", "--into", path).exception
    )
    assert path.read_bytes() == before


def test_convert_hands_into_to_the_writer(run, tmp_path, register):
    @attrs.frozen
    class Patch(tl.Serializer):
        suffixes: ClassVar = (".patch",)
        into: str | None = None

        def write(self, snapshot, file):
            file.write(self.into.encode())

    register(serializers={"Patch": Patch})
    invoke("convert", run, tmp_path / "a.patch", "--into", run / "history.jsonl")
    assert (tmp_path / "a.patch").read_text() == str(run / "history.jsonl")
