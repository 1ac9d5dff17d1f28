import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import chain, normal
from support.training import SEQUENCE, as_bytes, assert_close
from tapeloom.extend import Strategy

Streams = tl.sources.Streams


def make_trainer(backend=None, lr=0.0):
    model = chain(SEQUENCE, tl.layers.LSTM(4), tl.layers.Dense(2), dtype="float64", backend=backend)
    return tl.Trainer(model, "mse", tl.optimizers.SGD(lr))


def windows(source):
    return list(source.batches(0, np.random.default_rng(0)))


LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=5)
LAYOUTS = st.builds(
    lambda streams, interval, extra, shuffle: dict(  # noqa: C408
        streams=streams, interval=interval, depth=interval + extra, shuffle=shuffle
    ),
    st.integers(1, 4),
    st.integers(1, 6),
    st.integers(0, 7),
    st.booleans(),
)


@settings(max_examples=100)
@given(LENGTHS, LAYOUTS)
def test_every_time_step_is_scored_exactly_once(lengths, layout):
    sequences = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    source, scored = Streams(sequences, [-steps for steps in sequences], **layout), []
    for batch in windows(source):
        assert batch.inputs.shape[0] <= layout["streams"]
        assert batch.inputs.shape[1] <= layout["depth"]
        assert (batch.inputs == -batch.targets).all()
        scored += batch.inputs[... if batch.mask is None else batch.mask].ravel().tolist()
    assert sorted(scored) == list(range(sum(lengths)))
    resumed = source.resume(0, np.random.default_rng(0), 2)
    assert [b.inputs.tolist() for b in resumed] == [b.inputs.tolist() for b in windows(source)[2:]]


@settings(max_examples=10)
@given(lengths=LENGTHS.filter(lambda lengths: len(lengths) > 1), layout=LAYOUTS)
def test_carried_and_reset_state_gives_the_loss_of_whole_sequences(lengths, layout, backend):
    trainer = make_trainer(backend)
    inputs, targets = ([normal(n, width, seed=n) for n in lengths] for width in (3, 2))
    errors = [trainer.model.predict(x[None])[0] - y for x, y in zip(inputs, targets, strict=True)]
    source, expected = Streams(inputs, targets, **layout), np.mean(np.concatenate(errors) ** 2)
    history = trainer.fit(source, max_epochs=2, validation=source)
    assert history.column("loss") == pytest.approx([expected] * 2)
    assert history.column("validation_loss") == pytest.approx([expected] * 2)


@pytest.mark.parametrize("depth", [3, 7])
def test_gradients_reach_back_by_the_depth_and_no_further(depth, backend, torch):
    trainer, inputs, targets = make_trainer(backend), normal(16, 3), normal(16, 2, seed=1)
    layers = {"l0": torch.nn.LSTM(3, 4), "l1": torch.nn.Linear(4, 2)}
    peer = torch.nn.ModuleDict(layers).double()
    theirs = {name.removesuffix("_l0"): array for name, array in peer.named_parameters()}
    for name, array in theirs.items():
        array.detach().numpy()[...] = trainer.model.parameters[name]
    x, y = torch.tensor(inputs).double(), torch.tensor(targets).double()

    for index, batch in enumerate(
        windows(Streams(inputs, targets, streams=1, interval=3, depth=depth))
    ):
        start, scored = 3 * index, depth - 3 if index else 0
        with torch.no_grad():
            state = peer.l0(x[:start])[1] if start else None
        errors = peer.l1(peer.l0(x[start : start + depth], state)[0]) - y[start : start + depth]
        peer.zero_grad()
        (errors[scored:] ** 2).mean().backward()
        expected = {name: array.grad.numpy() for name, array in theirs.items()}
        assert_close(trainer.gradients(batch)[1], expected)
        trainer.step(batch)


def test_validation_and_pauses_do_not_disturb_the_carried_state(backend):
    source = Streams(normal(90, 3), normal(90, 2), streams=3, interval=4, depth=6, shuffle=True)
    whole, parts = make_trainer(backend, 0.1), make_trainer(backend, 0.1)
    whole.fit(source, max_epochs=2)
    for limit in (3, 10, None):
        parts.fit(source, max_steps=limit, max_epochs=2, validation=source, validate_every=2)
    assert as_bytes(parts.model.parameters) == as_bytes(whole.model.parameters)


def test_a_plain_step_starts_from_zero_state():
    trainer, arrays = make_trainer(), (normal(2, 4, 3), normal(2, 4, 2))
    fresh = trainer.step(tl.Batch(*arrays, reset=True))
    assert trainer.step(*arrays) == fresh != trainer.step(tl.Batch(*arrays, reset=False))


def test_evaluation_memory_follows_the_window_and_not_the_data():
    trainer, inputs, targets = make_trainer("numpy"), normal(64000, 3), normal(64000, 2)
    trainer.evaluate(Streams(inputs[:1024], targets[:1024], streams=128, interval=4))
    tracemalloc.start()
    trainer.evaluate(Streams(inputs, targets, streams=128, interval=4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs.nbytes / 3


def test_several_inputs_go_by_name():
    a, b = tl.Input("a", ("batch", "time", 1)), tl.Input("b", ("batch", "time", 2))
    hidden = tl.layers.LSTM(4)(tl.layers.Concatenate()(a, b), name="l0")
    model = tl.Model([a, b], tl.layers.Dense(2)(hidden, name="l1"), dtype="float64")
    inputs, targets, layout = (
        normal(40, 3),
        normal(40, 2),
        {"interval": 4, "depth": 6, "streams": 2},
    )
    named = Streams({"a": inputs[:, :1], "b": inputs[:, 1:]}, {"l1": targets}, **layout)
    expected = make_trainer().evaluate(Streams(inputs, targets, **layout))
    assert tl.Trainer(model, "mse").evaluate(named) == pytest.approx(expected)


def test_a_rank_reads_only_its_own_streams():
    class SecondHalf(Strategy):
        def shard(self, rows):
            return slice(rows // 2, rows)

    steps = np.arange(1, 41)
    source = Streams(steps, steps, streams=4, interval=5)
    for whole, mine in zip(windows(source), windows(source.for_rank(SecondHalf())), strict=True):
        assert whole.inputs.all()
        assert mine.inputs.tolist() == [[0] * 5] * 2 + whole.inputs[2:].tolist()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((normal(5, 3), normal(4, 2)), {}, "same lengths"),
        (([], []), {}, "none of them empty"),
        (([1, 2], [1, 2]), {}, r"array of \(time, \.\.\.\)"),
        (([normal(5, 3), normal(5, 2)], [normal(5)] * 2), {}, "one shape"),
        ((normal(5, 3), normal(5, 2)), {"interval": 4, "depth": 2}, "at least the interval"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(tl.UsageError, match=message):
        Streams(*arguments, **options)


def test_the_number_of_streams_changes_only_with_a_reset():
    trainer = make_trainer()
    trainer.step(tl.Batch(normal(2, 4, 3), normal(2, 4, 2), reset=True))
    with pytest.raises(tl.UsageError, match="carried for 2 rows"):
        trainer.step(tl.Batch(normal(3, 4, 3), normal(3, 4, 2), reset=False))
