"""Lists of sequences of different lengths: each row must give what it gives alone."""

import itertools

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import layers
from tapeloom._execution.binding import Binding

LENGTHS = [5, 3, 7, 3, 5, 4, 5]
MIDDLES = {
    "both ways": lambda x: layers.GRU(3, bidirectional=True)(x),
    "reversed": lambda x: layers.LSTM(3, reverse=True)(x),
    "convolved": lambda x: np.transpose(
        layers.Conv1d(3, 3, padding="same")(np.transpose(x, (0, 2, 1))), (0, 2, 1)
    ),
    "centred": lambda x: x - x.mean(1)[:, None],
    "attention": lambda x: layers.Softmax()(x @ np.transpose(x, (0, 2, 1))) @ x,
}
ENDS = {"steps": lambda h: h, "last": lambda h: h[:, -1], "largest": lambda h: h.max(1)}


def sequences(lengths=LENGTHS, width=2, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((length, width)) for length in lengths]


def build(middle="both ways", end="steps"):
    x = tl.Input("x", ("batch", "time", 2), "float64")
    return tl.Model(
        x, layers.Dense(2)(ENDS[end](MIDDLES[middle](layers.Dense(2)(x)))), backend="numpy"
    )


def assert_same(left, right):
    for name in left:
        np.testing.assert_allclose(left[name], right[name], atol=1e-11)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("middle", MIDDLES)
def test_each_row_gives_what_it_would_alone(middle, end):
    model, inputs, weights = build(middle, end), sequences(), [1, 2, 0, 0.5, 1, 3, 1]
    alone = [model.predict(row[None])[0] for row in inputs]
    predictions = model.predict(inputs)
    assert isinstance(predictions, list if end == "steps" else np.ndarray)
    assert_same(dict(enumerate(alone)), predictions)

    targets = [np.cos(3 * row) for row in alone]
    trainer = tl.Trainer(model, "mse", metrics=["mse"])
    shares = np.array([weight * row.size for weight, row in zip(weights, alone, strict=True)])
    shares /= shares.sum()
    each = [trainer.gradients(x[None], y[None]) for x, y in zip(inputs, targets, strict=True)]
    loss, gradients = trainer.gradients(inputs, targets, weights=weights)
    assert loss == pytest.approx(shares @ [one for one, _ in each])
    for name, gradient in gradients.items():
        expected = np.tensordot(shares, [one[name] for _, one in each], 1)
        np.testing.assert_allclose(gradient, expected, atol=1e-12)
    scores = trainer.evaluate((inputs, targets, weights), batch_size=3)
    assert scores == pytest.approx({"loss": loss, "mse": loss})


def test_batch_norm_takes_its_moments_over_all_real_steps():
    x = tl.Input("x", ("batch", "time", 2), "float64")
    hidden = layers.BatchNorm(axis=-1)(
        layers.Dense(3, "tanh")(layers.BatchNorm(axis=-1)(layers.Dense(3)(x)))
    )
    trainer = tl.Trainer(tl.Model(x, layers.Dense(2)(hidden)), "mse")
    inputs, targets = sequences(), sequences(seed=1)
    loss, gradients = trainer.gradients(inputs, targets)
    joined = trainer.gradients(np.concatenate(inputs)[None], np.concatenate(targets)[None])
    assert loss == pytest.approx(joined[0])
    assert_same(gradients, joined[1])
    assert_same(gradients.statistics, joined[1].statistics)


def test_each_of_several_losses_is_a_mean_over_its_own_items():
    x, lengths = tl.Input("x", ("batch", "time", 2), "float64"), tl.Input("n", ("batch",), "int64")

    def trainer(inputs, **options):
        steps, last = layers.GRU(2, return_state=True)(x, **options)
        model = tl.Model(inputs, {"steps": steps, "kind": last}, backend="numpy")
        return tl.Trainer(model, {"steps": "mse", "kind": "cross_entropy"})

    def padded(rows):
        return np.stack([np.pad(row, ((0, 7 - len(row)), (0, 0))) for row in rows])

    inputs, steps, kinds = sequences(), sequences(seed=1), [0, 1, 1, 0, 1, 0, 0]
    loss, gradients = trainer(x).gradients(inputs, {"steps": steps, "kind": kinds})
    expected = trainer([x, lengths], lengths=lengths).gradients(
        {"x": padded(inputs), "n": LENGTHS},
        {"steps": padded(steps), "kind": kinds},
        mask={"steps": np.arange(7) < np.array(LENGTHS)[:, None]},
    )
    assert loss == pytest.approx(expected[0])
    assert_same(gradients, expected[1])


@pytest.mark.parametrize("container", [list, tuple, lambda rows: np.array(rows, object)])
def test_token_inputs_may_have_lengths_of_their_own(container):
    source, typed = (tl.Input(name, ("batch", f"{name} time"), "int64") for name in ("a", "b"))
    state = layers.GRU(3, return_sequences=False)(layers.Embedding(4, 2)(source))
    decoded = layers.GRU(3)(layers.Embedding(4, 2)(typed), initial_state=state)
    model = tl.Model([source, typed], {"next": decoded, "state": state}, backend="numpy")
    data = {"a": container([[1, 2, 3], [0], [3, 3]]), "b": container([[1], [2, 0], [1, 1]])}
    found = model.predict(data)
    assert found["state"].shape == (3, 3)
    alone = model.predict({"a": [[0]], "b": [[2, 0]]})
    np.testing.assert_allclose(found["next"][1], alone["next"][0], atol=1e-6)
    trainer = tl.Trainer(model, {"next": "cross_entropy"}, tl.optimizers.Adam(0.05))
    history = trainer.fit((data, data["b"]), max_epochs=5, validation=(data, data["b"]))
    assert history[-1]["validation_loss"] < history[0]["loss"]


def test_time_may_be_the_last_axis_and_outputs_stay_lists_where_their_lengths_agree():
    x = tl.Input("x", ("batch", 2, "time"))
    model = tl.Model(x, x[:, :, ::4], backend="numpy")
    found = model.predict([row.T for row in sequences([5, 7])])
    assert isinstance(found, list)
    assert [row.shape for row in found] == [(2, 2), (2, 2)]


def test_masked_targets_are_left_out():
    trainer, inputs, targets = tl.Trainer(build(), "mse"), sequences(), sequences(seed=1)
    masked = [np.ma.masked_greater(row, 0.5) for row in targets]
    expected = trainer.evaluate(tl.Batch(inputs, targets, mask=[row <= 0.5 for row in targets]))
    assert trainer.evaluate((inputs, masked)) == pytest.approx(expected)


def test_batches_group_similar_lengths_and_hold_each_row_once():
    lengths, seen = np.random.default_rng(0).integers(1, 9, 66), []

    class Watching(tl.Trainer):
        def step(self, batch):
            seen.append(batch.rows)
            return super().step(batch)

    Watching(build(), "mse").fit((sequences(lengths),) * 2, batch_size=8, max_epochs=2)
    assert sorted(np.concatenate(seen[:9])) == list(range(66))
    assert all(np.ptp(lengths[rows]) <= 2 for rows in seen if len(rows) == 8)
    assert seen[:9] != seen[9:]


def test_an_interrupt_between_the_parts_of_a_batch_loses_nothing(monkeypatch):
    data, backward, passes = (sequences(), sequences(seed=1)), Binding.backward, itertools.count()
    unbroken, broken = (tl.Trainer(build("attention"), "mse") for _ in range(2))
    unbroken.fit(data, batch_size=7, max_epochs=3)

    def interrupting(binding):
        if next(passes) == 6:
            raise KeyboardInterrupt
        backward(binding)

    monkeypatch.setattr(Binding, "backward", interrupting)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(data, batch_size=7, max_epochs=3)
    assert broken.fit(data, batch_size=7, max_epochs=3) == unbroken.progress.history
    assert (broken.model.parameters.flat == unbroken.model.parameters.flat).all()


def test_a_run_resumes_exactly_and_notices_other_data(tmp_path):
    def fit(data, **options):
        trainer = tl.Trainer(build(), "mse", accumulate=2)
        trainer.fit(data, batch_size=2, **options)
        return trainer.model.parameters.flat

    data = sequences(), sequences(seed=1)
    fit(data, max_steps=5, checkpoints=tmp_path)
    assert (fit(data, max_steps=11, checkpoints=tmp_path) == fit(data, max_steps=11)).all()
    data[0][4][2, 1] += 1
    with pytest.raises(tl.UsageError, match="not the run that was saved"):
        fit(data, max_steps=12, checkpoints=tmp_path)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (sequences([3, 0]), sequences([3, 0]), "Row 1 of the input 'x' is empty"),
        ([np.ones((3, 2)), np.ones(4)], sequences([3, 4]), "Row 1 .* should have shape"),
        (sequences([3, 4]), sequences([3, 4, 5]), "same number of rows"),
        (sequences([3, 4]), sequences([3, 5]), r"expects targets of shape.*rows \[1\]"),
        (sequences([3, 4]), [np.ones((3, 2)), None], "Row 1 of the targets should hold real"),
    ],
)
def test_a_bad_row_is_named(inputs, targets, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.Trainer(build(), "mse").fit((inputs, targets), max_epochs=1)


def test_a_loss_that_is_one_number_for_the_batch_is_refused():
    trainer = tl.Trainer(build(), lambda prediction, target: abs(prediction - target).mean())
    with pytest.raises(tl.UsageError, match="one number for the whole batch"):
        trainer.step(sequences(), sequences())


def test_a_row_that_is_not_finite_changes_nothing():
    trainer, inputs = tl.Trainer(build(), "mse"), sequences()
    before, inputs[3][0, 0] = trainer.model.parameters.flat.copy(), np.nan
    with pytest.raises(tl.NonFiniteError, match="first in the output of"):
        trainer.step(inputs, sequences())
    assert (trainer.model.parameters.flat == before).all()


@pytest.mark.parametrize("lengths", [[70, 200, 70, 130], [70, 2, 200, 1]])
def test_batch_norm_agrees_on_every_backend_when_time_is_last(lengths, backend):
    x = tl.Input("x", ("batch", 2, "time"))
    y = np.tanh(layers.BatchNorm()(x * tl.Parameter((2, 1), 0.5) + np.sin(x)))
    trainer = tl.Trainer(tl.Model(x, y, backend=backend), "mse")
    inputs = [row.T + len(row) / 100 for row in sequences(lengths)]
    targets = [row.T for row in sequences(lengths, seed=1)]
    found = trainer.gradients(inputs, targets)[1]
    joined = trainer.gradients(np.hstack(inputs)[None], np.hstack(targets)[None])[1]
    for name, expected in (joined | joined.statistics).items():
        np.testing.assert_allclose((found | found.statistics)[name], expected, 1e-4, 1e-6)


def test_ctc_takes_labels_of_their_own_lengths_and_names_the_row_of_the_data():
    trainer, inputs = tl.Trainer(build(), tl.losses.CTC()), sequences()
    labels = [[1, 1], [], [1], [1], [1, 1, 1], [1], []]
    alone = [
        trainer.gradients(row[None], np.array([[*each, -1]]))[0]
        for row, each in zip(inputs, labels, strict=True)
    ]
    assert trainer.evaluate((inputs, labels))["loss"] == pytest.approx(np.mean(alone))
    labels[3] = [1, 1, 1]
    with pytest.raises(tl.UsageError, match="no alignment for row 3"):
        trainer.fit((inputs, labels), max_epochs=1)
