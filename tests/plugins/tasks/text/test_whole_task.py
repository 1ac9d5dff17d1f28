import json

import numpy as np
import pytest

import tapeloom as tl
from support.whole_tasks import whole_file

TEXT = "The loom weaves a tape.\nThe café feeds  the loom. " * 4


def trained(**settings):
    recipe = tl.tasks.TextRecipe(units=8, width=4, streams=2, warm_up=1, **settings)
    return tl.tasks.TextModel.train(TEXT, recipe=recipe, max_steps=4, backend="numpy")


def bits(found):
    chosen = found["probabilities"][np.arange(len(found["ids"]) - 1), ..., found["ids"][1:]]
    return -np.log2(chosen).mean(axis=0)


@pytest.mark.parametrize(
    "settings", [{}, {"lowercase": True, "collapse_space": True, "cell": "GRU", "layers": 2}]
)
def test_the_file_folds_and_scores_as_the_model_does(tmp_path, settings):
    model = trained(**settings)
    run = whole_file(model.model, tmp_path)
    text = "\ufeff  The CAFÉ\r\r\nweaves\t\ufeff a \u2603\rtape\r"
    found = run({"text": list(text)})
    assert found["ids"].tolist() == model.encode(text).tolist()
    assert bits(found) == pytest.approx(model.score(text).bits_per_char, abs=1e-5)
    assert found["prediction"][-1] == model.sample(1, prompt=text, temperature=0)
    stored = run.session.get_modelmeta().custom_metadata_map["alphabet"]
    assert "".join(json.loads(stored)) == model.symbols
    for given, message in (
        (["The"], "must be one character"),
        (list("cafe\u0301"), "Compose its accents"),
        ([], "no characters"),
    ):
        with pytest.raises(Exception, match=message):
            run({"text": given})


def test_with_state_it_samples_a_character_at_a_time(tmp_path):
    model = trained()
    run = whole_file(model.model, tmp_path, state=True)
    feed = {"text": list("The lo"), "rnn0.hidden": np.zeros((1, 8)), "rnn0.cell": np.zeros((1, 8))}
    written = ""
    for _ in range(6):
        found = run(feed)
        written += found["prediction"][-1]
        feed = {name: found.get(f"{name}.next", [written[-1]]) for name in feed}
    assert written == model.sample(6, prompt="The lo", temperature=0)
    whole = whole_file(model.model, tmp_path)({"text": list("The lo" + written[:-1])})
    np.testing.assert_allclose(found["probabilities"][0], whole["probabilities"][-1], atol=1e-6)
    with pytest.warns(tl.TapeloomWarning, match="--whole-task"):
        tl.save(model.model, tmp_path / "plain.onnx")


def test_a_recur_net_of_bytes_with_classes_and_a_bottom_layer(tmp_path):
    x = tl.Input("x", ("batch", "time", 4))
    hidden = tl.layers.RecurCell(6)(tl.layers.Dense(3, "relu")(x))
    net = tl.Model(x, tl.layers.Dense(10)(hidden))
    settings = {"alphabet": "8 abc", "collapse_chars": "12", "classnames": ["x", "y"]}
    settings |= {"utf8": False, "collapse_space": True, "case_insensitive": True}
    net.metadata["recur"] = {"metadata": json.dumps(settings)}
    tl.save(net, tmp_path / "a.net")
    model, text = tl.tasks.TextModel.load(tmp_path / "a.net", backend="numpy"), " aB é 1c\nca"
    found = whole_file(model.model, tmp_path)({"text": list(text.encode())})
    assert found["ids"].tolist() == model.encode(text).tolist()
    np.testing.assert_allclose(bits(found), list(model.score(text).classes.values()), atol=1e-5)
