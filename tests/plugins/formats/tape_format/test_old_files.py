"""What version 1 wrote must open for ever. The files in `version_1` are never made again.

`trainer.tape` is `version_1_trainer()` after `fit(trainer, 7)`, on the NumPy backend.
`stream.tape` is a stream of an embedding, an LSTM and a GRU after one step.
`expected.npz` has the data, and what the two gave then and went on to give.
`components.json` has the names of the settings of each built-in that a file could name.
If a change fails here, raise the component's `schema_version` and register a migrator.
"""

import json
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest

import tapeloom as tl
from tapeloom.extend import registry

FOLDER = Path(__file__).parent / "version_1"
METADATA = {"labels": ("cat", "dog", "émeu"), 7: [2**100, b"\0", None]}

# The file records the machine that wrote it, and any other is worth a warning.
pytestmark = pytest.mark.filterwarnings("ignore:This run will not repeat an unbroken one")


def version_1_trainer(backend="numpy"):
    layers, tied = tl.layers, tl.Parameter((3, 3), "fan_in_uniform", name="tied")
    tokens, image = (
        tl.Input("tokens", ("batch", "time"), "int64"),
        tl.Input("image", ("batch", 1, 4, 4)),
    )
    text = layers.GRU(2, bidirectional=True)(layers.Embedding(5, 2)(tokens))
    text = layers.LSTM(2, return_sequences=False)(layers.RNN(2, activation="relu")(text))
    seen = layers.BatchNorm()(layers.Conv2d(2, 3, padding=1, bias=False)(image))
    seen = layers.Flatten()(layers.MaxPool2d(2)(layers.Activation("relu")(seen)))
    both = layers.Dense(3, "tanh")(layers.Dropout(0.2)(layers.Concatenate()(text, seen)))
    both = layers.Dense(3)(layers.LayerNorm()(both), parameters={"weight": tied})
    y = layers.Dense(3)(both, name="head", parameters={"weight": tied.share(transposed=True)})
    model = tl.Model([tokens, image], y, seed=1, backend=backend, threads=1)
    model.metadata.update(METADATA)
    return tl.Trainer(
        model,
        "cross_entropy",
        tl.optimizers.AdamW(lr=0.02),
        plan=tl.Plan(freeze="embedding", groups={"gru": {"lr": 0.05}}),
        schedule=tl.schedules.WarmUp(2, tl.schedules.Cosine(20)),
        metrics=["accuracy"],
        clip_norm=1.0,
        accumulate=2,
    )


def inputs_of(expected):
    return {name: expected[name] for name in ("tokens", "image")}


def fit(trainer, steps, expected, **options):
    """Train to this total of steps, and return the losses on the way."""

    class Losses(tl.Callback):
        def on_step(self, trainer, loss):
            losses.append(loss)

    losses, data = [], (inputs_of(expected), expected["target"])
    callbacks = [Losses(), tl.callbacks.WeightAveraging(0.5), tl.callbacks.EarlyStopping(9)]
    trainer.fit(
        data, batch_size=4, max_steps=steps, validation=data, callbacks=callbacks, **options
    )
    return losses


@pytest.fixture
def expected():
    with np.load(FOLDER / "expected.npz") as arrays:
        return dict(arrays)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_it_loads_and_predicts(expected, backend):
    model = tl.load(FOLDER / "trainer.tape", backend=backend)
    assert_close(model.predict(inputs_of(expected)), expected["predictions"])
    assert model.metadata == METADATA


def test_it_trains_on(expected, backend):
    trainer = tl.load_trainer(FOLDER / "trainer.tape", backend=backend)
    assert_close(fit(trainer, 12, expected), expected["losses"])
    assert_close(trainer.model.predict(inputs_of(expected)), expected["later_predictions"])
    assert_close(trainer.kept["average"]["tied"], expected["later_average"])


def test_the_script_that_wrote_it_resumes_it(expected, tmp_path):
    shutil.copy(FOLDER / "trainer.tape", tmp_path / "v000001.tape")
    assert_close(fit(version_1_trainer(), 12, expected, checkpoints=tmp_path), expected["losses"])


def test_a_stream_steps_on(expected, backend):
    stream = tl.load_stream(FOLDER / "stream.tape", backend=backend)
    assert_close(stream.step(expected["tokens"][:, 1]), expected["streamed"])


def test_each_built_in_still_takes_its_saved_settings_or_has_migrators():
    migrators = [entry.load() for entry in registry.entries("migrators", third_party=False)]
    chains = {(migrator.subject, migrator.version) for migrator in migrators}
    for key, settings in json.loads((FOLDER / "components.json").read_text()).items():
        kind, name = key.split()
        cls = registry.find(kind, f"tapeloom:{name}")
        assert {(cls, version) for version in range(1, cls.schema_version)} <= chains, key
        if cls.schema_version == 1:
            fields = [field for field in attrs.fields(cls) if field.init]
            required = {field.alias for field in fields if field.default is attrs.NOTHING}
            assert required <= set(settings.split()) <= {field.alias for field in fields}, key
