import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from tapeloom_plugins.tasks.text.commands import text as text_command
from tapeloom_plugins.tools.file_commands.convert import convert

TEXT = "The loom weaves 100% of a tape.\r\nThe café feeds  the Loom. " * 4
OTHER = "THE caf\u00e9\u2603 \t weaves 10%\nof Zebras."


def trained(text=TEXT, steps=3, run=None, **settings):
    recipe = tl.tasks.TextRecipe(**{"recur": True, "units": 8, "streams": 2} | settings)
    return tl.tasks.TextModel.train(text, recipe=recipe, max_steps=steps, run=run, backend="numpy")


@pytest.mark.parametrize(
    "flags", ["", "--lowercase --collapse-space", "--max-symbols 9 --dropout 0.2"]
)
def test_a_run_converts_to_a_net_that_scores_the_same(tmp_path, flags):
    (tmp_path / "a.txt").write_bytes(TEXT.encode())
    run, net = str(tmp_path / "run"), str(tmp_path / "a.net")
    small = "--recur --units 8 --streams 2 --warm-up 1 --max-steps 8 --backend numpy"
    training = ["train", str(tmp_path / "a.txt"), "--run", run, *f"{small} {flags}".split()]
    for command, arguments in ((text_command, training), (convert, [run, net])):
        assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    model, loaded = (tl.tasks.TextModel.load(path, backend="numpy") for path in (run, net))
    assert loaded.model.metadata["text"] == model.model.metadata["text"]
    assert loaded.score(OTHER) == model.score(OTHER)
    assert loaded.sample(20) == model.sample(20)


def test_the_alphabet_is_stored_in_recurs_lines(tmp_path):
    model = trained("ééééé%%%%\n\n\nzzZq " * 2, max_symbols=5)
    tl.save(model.model, tmp_path / "a.net")
    assert tl.load(tmp_path / "a.net").metadata["recur"]["metadata"] == (
        "alphabet z%0a%20%25%c3%a9\ncollapse_chars Zq\nutf8 1\n"
        "collapse_space 0\ncase_insensitive 0\n"
    )
    assert model.encode("qZé?").tolist() == [0, 0, 4, 2]
    assert len(trained("".join(map(chr, range(0x400, 0x600))), steps=1).symbols) == 256


def test_a_run_resumes_exactly_and_keeps_its_rules(tmp_path):
    trained(steps=2, run=tmp_path, lowercase=True)
    resumed, whole = (trained(steps=4, run=run, lowercase=True) for run in (tmp_path, None))
    np.testing.assert_array_equal(resumed.model.parameters.flat, whole.model.parameters.flat)
    with pytest.raises(tl.UsageError, match="has lowercase=True"):
        trained(run=tmp_path)
    with pytest.raises(tl.UsageError, match="has recur=True"):
        trained(run=tmp_path, lowercase=True, recur=False)


def test_other_text_models_are_told_of_the_flag(tmp_path):
    with pytest.raises(tl.UsageError, match="one layer of recur's own cell"):
        trained(cell="GRU")
    with pytest.raises(tl.UsageError, match="text train --recur"):
        tl.save(trained(recur=False, cell="RecurCell").model, tmp_path / "a.net")
    model = trained().model
    model.metadata["text"]["alphabet"]["normalize"] = True
    with pytest.warns(tl.TapeloomWarning, match="leaves out the alphabet"):
        tl.save(model, tmp_path / "a.net")
