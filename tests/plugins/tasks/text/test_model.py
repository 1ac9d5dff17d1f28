import collections
import math

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain
from tapeloom.extend import read_snapshot
from tapeloom_plugins.tasks.text.baseline import bigram_bits

TextModel, TextRecipe = tl.tasks.TextModel, tl.tasks.TextRecipe
WORDS = ["the", "loom", "weaves", "a", "long", "tape", "of", "thread\n"]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 1200))
SMALL = TextRecipe(
    units=24, width=8, streams=8, interval=12, rate=0.03, warm_up=5, validate_every=10
)


def train(text=TEXT, recipe=SMALL, **options):
    return TextModel.train(text, recipe=recipe, **{"backend": "numpy", **options})


@pytest.fixture(scope="module")
def trained():
    return train(max_steps=200)


def test_it_learns_what_a_bigram_cannot(trained):
    ids = trained.encode(TEXT)
    assert (
        trained.score(TEXT[-500:]).bits_per_char < 0.9 < bigram_bits(ids, ids, len(trained.symbols))
    )
    assert set(trained.sample(100, prompt="the ", temperature=0.3).split(" ")[:-1]) <= set(WORDS)


def test_scoring_in_chunks_equals_one_whole_prediction(trained):
    ids = trained.encode(TEXT[:2500] + "?")
    logits = trained.model.predict(ids[None, :-1])[0].astype("float64")
    costs = -np.log2(np.exp(logits[range(2500), ids[1:]]) / np.exp(logits).sum(axis=1))
    for skip in (0, 1500):
        score = trained.score(TEXT[:2500] + "?", skip=skip)
        assert score.bits_per_char == pytest.approx(costs[skip:].mean(), rel=1e-5)
        assert (score.characters, score.unseen) == (2500 - skip, 1)


def test_samples_follow_the_probabilities_and_never_hold_the_placeholder():
    model = train("abc" * 20, max_steps=0)
    model.model.parameters["head.weight"] = 0
    model.model.parameters["head.bias"] = np.log([50, 1, 2, 5])
    sample = model.sample(2000, temperature=1, seed=3)
    shares = {symbol: count / 2000 for symbol, count in collections.Counter(sample).items()}
    assert shares == pytest.approx({"a": 1 / 8, "b": 2 / 8, "c": 5 / 8}, abs=0.03)
    assert model.sample(50, temperature=1, seed=3) == sample[:50] != model.sample(50, temperature=1)
    assert model.sample(5, temperature=0) == "ccccc"


def test_the_bigram_baseline_follows_its_formula():
    chance = (1 + 2 / 5) / (2 + 1)  # After 0, which came twice, 1 came once.
    assert bigram_bits(np.array([0, 1, 0, 0]), np.array([0, 1]), 2) == pytest.approx(
        -math.log2(chance)
    )


def test_a_stopped_run_resumes_exactly(tmp_path, backend):
    recipe = attrs.evolve(SMALL, dropout=0.1, layers=2, cell="gru")
    whole = train(recipe=recipe, run=tmp_path / "whole", max_steps=75, backend=backend)
    for steps in (3, 10, 27, 75):
        parts = train(recipe=recipe, run=tmp_path / "parts", max_steps=steps, backend=backend)
    for model in (parts, TextModel.load(tmp_path / "parts")):
        np.testing.assert_array_equal(model.model.parameters.flat, whole.model.parameters.flat)
    progress = [read_snapshot(tmp_path / run)["trainer"]["progress"] for run in ("whole", "parts")]
    assert progress[0] == progress[1]


def test_an_overfitting_run_ends_itself_and_gives_its_best_weights(tmp_path):
    noise = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 500))
    model = train(noise[:300], validation=noise[300:], run=tmp_path)
    scores = tl.load_trainer(tmp_path, backend="numpy").progress.history.column(
        "validation_bits_per_char"
    )
    assert len(scores) - 1 - np.argmin(scores) == SMALL.patience
    for given in (model, TextModel.load(tmp_path)):
        assert given.score(noise[300:]).bits_per_char == pytest.approx(min(scores), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": TEXT + "!"}, "training.text was"),
        ({"validation": "the loom"}, "validation_text was"),
        ({"recipe": attrs.evolve(SMALL, rate=0.5)}, "lr was"),
        ({"recipe": attrs.evolve(SMALL, averaging=0.5)}, "averaging was"),
        ({"recipe": attrs.evolve(SMALL, lowercase=True)}, "part of its alphabet"),
    ],
)
def test_resuming_something_else_names_the_difference(changes, message, tmp_path):
    train(run=tmp_path, max_steps=2)
    with pytest.raises(tl.UsageError, match=message):
        train(run=tmp_path, max_steps=4, **changes)


def test_new_text_keeps_the_runs_alphabet(tmp_path):
    first = train(run=tmp_path, max_steps=12)
    second = train("Other words! " * 30, run=tmp_path, max_steps=24, allow_changes=True)
    assert second.symbols == first.symbols == TextModel.load(tmp_path).symbols


def test_mistakes_are_explained(trained):
    damaged = trained.model.clone()
    damaged.metadata["text"]["alphabet"]["unknown"] = 999
    for action, message in [
        (lambda: train("short"), "at least 20 characters"),
        (lambda: trained.score("a"), "at least 2 characters"),
        (lambda: trained.score(b"ab"), "must be a string"),
        (lambda: trained.sample(temperature=-1), "temperature"),
        (lambda: trained.sample(class_name="poems"), "has no classes"),
        (lambda: TextRecipe(cell="Dense"), "not a recurrent cell"),
        (lambda: TextRecipe(units=0), "units must be"),
        (lambda: TextModel(chain(("batch", 3), tl.layers.Dense(2))), "not a text model"),
        (lambda: TextModel(damaged), "text settings are not valid"),
    ]:
        with pytest.raises(tl.TapeloomError, match=message):
            action()
