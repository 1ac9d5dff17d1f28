"""Files from version 1 of a plugin, opened by its later versions."""

import copy

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.checkpoints import DATA, small_fit, small_trainer, state
from tapeloom.extend import differences, take_snapshot, upgrade
from tapeloom_plugins.formats.tape_format import layout
from tapeloom_plugins.tools.file_commands.convert import convert


def scale_layer(version, setting, role, shape):
    """Return one version of a layer that computes y = setting · parameter · x."""

    class Base(tl.Layer):
        schema_version = version

        def parameters(self, x):
            return {role: tl.Parameter(shape, 1.0), "shift": tl.Parameter((3,))}

        def forward(self, call):
            scale = getattr(self, setting) * call.parameters[role].reshape(3)
            call.output[...] = scale * call.input + call.parameters["shift"]

        def backward(self, call):
            error, gradients = call.output_gradient, call.parameter_gradients
            if role in gradients:
                total = getattr(self, setting) * (error * call.input).sum(0)
                gradients[role][...] = total.reshape(shape)
            gradients["shift"][...] = error.sum(0)
            if call.input_gradient is not None:
                scale = getattr(self, setting) * call.parameters[role].reshape(3)
                call.input_gradient[...] = error * scale

    return attrs.make_class("Scale", {setting: attrs.field(type=float)}, (Base,), frozen=True)


FIRST, THIRD = scale_layer(1, "factor", "w", (3,)), scale_layer(3, "gain", "weight", (1, 3))


def rename_setting(data):
    data["settings"]["gain"] = data["settings"].pop("factor")


def reshape_weight(data):
    data["arrays"]["weight"] = data["arrays"].pop("w").reshape(1, 3)


STEPS = {"a": tl.Migrator(THIRD, 1, rename_setting), "b": tl.Migrator(THIRD, 2, reshape_weight)}


def tied_trainer(layer, role, shape, trainable=True):
    x = tl.Input("x", ("batch", 3))
    shared = {role: tl.Parameter(shape, 1.0, trainable=trainable)}
    y = layer(1.5)(layer(0.5)(x, name="a", parameters=shared), name="b", parameters=shared)
    return tl.Trainer(tl.Model(x, y, backend="numpy"), "mse", accumulate=2)


def fit(trainer, folder, steps):
    callbacks = [tl.callbacks.WeightAveraging()]
    return small_fit(trainer, folder, steps, (DATA[0], normal(12, 3, seed=2)), callbacks=callbacks)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_run_resumes_exactly_through_a_layers_chain(tmp_path, register, trainable):
    register(layers={"Scale": FIRST})
    fit(tied_trainer(FIRST, "w", (3,), trainable), tmp_path, 5)
    register(layers={"Scale": THIRD}, migrators=STEPS)
    assert list(tl.load(tmp_path, backend="numpy").parameters) == ["a.weight", "a.shift", "b.shift"]
    resumed = fit(tied_trainer(THIRD, "weight", (1, 3), trainable), tmp_path, 9)
    assert state(resumed) == state(fit(tied_trainer(THIRD, "weight", (1, 3), trainable), None, 9))


def test_convert_upgrades_a_file_so_that_it_needs_no_migrator(tmp_path, register):
    register(layers={"Scale": FIRST})
    trainer = fit(tied_trainer(FIRST, "w", (3,)), tmp_path / "run", 5)
    register(layers={"Scale": THIRD}, migrators=STEPS)
    convert([str(tmp_path / "run"), str(tmp_path / "a.tape")], standalone_mode=False)
    register(layers={"Scale": THIRD})
    model = tl.load_trainer(tmp_path / "a.tape", backend="numpy").model
    np.testing.assert_array_equal(model.predict(DATA[0]), trainer.model.predict(DATA[0]))


@pytest.mark.parametrize(
    ("written", "reading", "steps", "message"),
    [
        (FIRST, THIRD, {"a": STEPS["a"]}, "No migrator takes Scale from version 2 to 3"),
        (FIRST, THIRD, {"bad": tl.Migrator(THIRD, 1, lambda data: 1 / 0)}, "'bad' failed"),
        (THIRD, FIRST, {}, "version 3 of Scale, newer than version 1"),
    ],
)
def test_a_chain_that_cannot_be_followed(tmp_path, register, written, reading, steps, message):
    register(layers={"Scale": written})
    x = tl.Input("x", ("batch", 3))
    tl.save(tl.Model(x, written(2.0)(x), backend="numpy"), tmp_path / "a.tape")
    register(layers={"Scale": reading}, migrators=steps)
    with pytest.raises(tl.FileError, match=message):
        tl.load(tmp_path / "a.tape")


def test_an_optimizers_settings_state_and_groups_follow_its_chain(tmp_path, register):
    def version(number, setting, slot):
        class Base(tl.Optimizer):
            schema_version = number

            def start(self, xp, parameter):
                return {slot: xp.zeros_like(parameter)}

            def update(self, update):
                update.state[slot] += getattr(self, setting) * update.gradient
                update.parameter -= update.lr * update.state[slot]

        fields = {setting: attrs.field(type=float, default=1.0)}
        cls = attrs.make_class("Drift", fields, (Base,), frozen=True, slots=True)
        return cls, lambda: small_trainer(cls(), plan=tl.Plan(groups={"l1": {setting: 0.25}}))

    def rename(data):
        data["settings"]["share"] = data["settings"].pop("mu")
        data["arrays"]["total"] = data["arrays"].pop("s")

    (old, make_old), (new, make_new) = version(1, "mu", "s"), version(2, "share", "total")
    register(optimizers={"Drift": old})
    small_fit(make_old(), tmp_path, 4)
    register(optimizers={"Drift": new}, migrators={"rename": tl.Migrator(new, 1, rename)})
    assert state(small_fit(make_new(), tmp_path, 8)) == state(small_fit(make_new(), None, 8))


def test_convert_upgrades_components_inside_others(tmp_path, register):
    def version(number, setting):
        class Base(tl.Activation):
            schema_version = number

            def forward(self, xp, x):
                return getattr(self, setting) * x

            def slope(self, xp, x, y):
                return xp.full_like(x, getattr(self, setting))

        fields = {setting: attrs.field(type=float)}
        return attrs.make_class("Gain", fields, (Base,), frozen=True)

    old, new = version(1, "factor"), version(2, "gain")
    register(activations={"Gain": old})
    model = chain(("batch", 3), tl.layers.Dense(2, old(3.0)), backend="numpy")
    tl.save(tl.Trainer(model, "mse"), tmp_path / "a.tape")
    register(activations={"Gain": new}, migrators={"a": tl.Migrator(new, 1, rename_setting)})
    convert([str(tmp_path / "a.tape"), str(tmp_path / "b.tape")], standalone_mode=False)
    register(activations={"Gain": new})
    loaded = tl.load_trainer(tmp_path / "b.tape", backend="numpy").model
    np.testing.assert_array_equal(loaded.predict(DATA[0]), model.predict(DATA[0]))


def test_a_later_format_would_read_this_one_through_its_chain(tmp_path, register, monkeypatch):
    def mark(index):
        index["snapshot"]["metadata"]["migrated"] = True

    tl.save(small_trainer().model, tmp_path / "a.tape")
    monkeypatch.setattr(layout, "VERSION", 2)
    with pytest.raises(tl.FileError, match="No migrator takes tape from version 1 to 2"):
        tl.load(tmp_path / "a.tape")
    register(migrators={"broken": tl.Lazy("absent:step"), "mark": tl.Migrator("tape", 1, mark)})
    assert tl.load(tmp_path / "a.tape", backend="numpy").metadata == {"migrated": True}


def test_a_broken_format_costs_only_itself(tmp_path, register):
    class Broken(tl.Serializer):
        @classmethod
        def recognises(cls, path, head):
            raise RuntimeError

    class Rubbish(tl.Serializer):
        suffixes = 3

    register(serializers={"Broken": Broken, "Rubbish": Rubbish})
    (tmp_path / "a.txt").write_text("Some words.")
    with pytest.raises(tl.FileError, match=r"no format that is known here: .*\.tape"):
        tl.load(tmp_path / "a.txt")


@attrs.frozen
class Factored(tl.Optimizer):
    """Keeps slots that are not shaped like the parameter, one of which depends on its shape."""

    def start(self, xp, parameter):
        return {"total": xp.zeros(()), "rows": xp.zeros((len(parameter), 1))}

    def update(self, update):
        update.state["total"] += 1
        update.state["rows"] += 1


def test_slots_of_other_shapes_follow_a_rename_or_start_afresh(tmp_path, register):
    register(layers={"Scale": FIRST}, optimizers={"Factored": Factored})
    trainer = tl.Trainer(tied_trainer(FIRST, "w", (3,)).model, "mse", Factored())
    trainer.step(normal(2, 3), normal(2, 3))
    tl.save(trainer, tmp_path / "old.tape")
    register(layers={"Scale": THIRD}, optimizers={"Factored": Factored}, migrators=STEPS)
    assert tl.load(tmp_path / "old.tape").parameters["a.weight"].shape == (1, 3)
    with pytest.warns(tl.TapeloomWarning, match="a.weight was migrated.*'rows'"):
        slots = take_snapshot(tl.load_trainer(tmp_path / "old.tape", backend="numpy"))["optimizer"]
    assert slots["total"]["a.weight"] == 1
    assert slots["rows"]["a.weight"].tolist() == [[0]]
    assert slots["rows"]["a.shift"].tolist() == [[1]] * 3


def test_a_groups_own_optimizer_is_migrated_with_its_shared_state(tmp_path, register):
    def version(number, slot):
        @attrs.frozen
        class Pooled(tl.Optimizer):
            schema_version = number

            def start_shared(self, xp):
                return {slot: xp.zeros(())}

            def update_shared(self, shared, updates):
                shared[slot] = shared[slot] + sum(abs(u.gradient).sum() for u in updates)

            def update(self, update):
                update.parameter -= update.lr * update.gradient / update.shared[slot]

        plan = tl.Plan(groups={"l1": {"optimizer": Pooled(), "lr": 0.5}})
        return Pooled, lambda: small_trainer(tl.optimizers.Adam(), plan=plan)

    def rename(data):
        if "mean" in data["arrays"]:  # Adam has a slot of this name too, which must stay.
            data["arrays"]["total"] = data["arrays"].pop("mean")

    (old, make_old), (new, make_new) = version(1, "mean"), version(2, "total")
    register(optimizers={"Pooled": old})
    small_fit(make_old(), tmp_path, 4)
    register(optimizers={"Pooled": new}, migrators={"rename": tl.Migrator(new, 1, rename)})
    assert state(small_fit(make_new(), tmp_path, 8)) == state(small_fit(make_new(), None, 8))


def smoothing_model(register, version, step=None):
    """Version 2 renames one of the two blocks of state."""

    class Smooth(tl.Cell):
        states, schema_version = ("h", "slow") if version == 1 else ("level", "slow"), version

        def step(self, step):
            step.next[0] = 0.9 * step.previous[0] + step.previous[1] + np.tanh(step.gates[0])
            step.next[1] = 0.5 * step.previous[1] + 0.1

    register(
        layers={"Smooth": Smooth}, migrators={"a": tl.Migrator(Smooth, 1, step)} if step else {}
    )
    return chain(("batch", "time", 1), Smooth(1), backend="numpy")


def rename_block(data):
    assert "weight_ih" in data["arrays"]
    if data["holds"] == "state":
        data["arrays"]["level"] = data["arrays"].pop("h")


def test_a_runs_carried_state_is_migrated_or_refused(tmp_path, register):
    streams = tl.sources.Streams(normal(40, 1), normal(40, 1, seed=1), streams=2, interval=5)
    trainer = tl.Trainer(smoothing_model(register, 1), "mse")
    trainer.fit(streams, max_steps=2)
    tl.save(trainer, path := tmp_path / "run.tape")
    expected = trainer.fit(streams, max_epochs=1)
    smoothing_model(register, 2, rename_block)
    assert tl.load_trainer(path, backend="numpy").fit(streams, max_epochs=1) == expected
    smoothing_model(register, 2, lambda data: None)
    with pytest.raises(tl.UsageError, match=r"carries the state \['l0.h'\].*its migrator"):
        tl.load_trainer(path, backend="numpy").fit(streams, max_epochs=1)


@pytest.mark.parametrize("name", ["stream.tape", "stream.npz"])
def test_a_saved_streams_state_is_migrated_or_refused(tmp_path, register, name):
    stream, chunk = smoothing_model(register, 1).stream(), normal(2, 3, 1)
    stream.feed(chunk)
    tl.save(stream, path := tmp_path / name)
    expected = stream.feed(chunk)
    smoothing_model(register, 2, rename_block)
    np.testing.assert_array_equal(tl.load_stream(path, backend="numpy").feed(chunk), expected)
    smoothing_model(register, 2, lambda data: None)
    with pytest.raises(tl.FileError, match="its migrator must"):
        tl.load_stream(path)


def test_a_loss_on_a_branch_of_logits_moves_to_its_output():
    model = chain(("batch", 3), tl.layers.Dense(2), tl.layers.Softmax())
    today = take_snapshot(tl.Trainer(model, "cross_entropy"))
    old, (output,) = copy.deepcopy(today), model.graph.outputs
    branch, losses = f"{output}.logits", old["trainer"]["settings"]["loss"]
    old["graph"]["nodes"].append(old["graph"]["nodes"][0] | {"name": branch, "outputs": [branch]})
    losses[branch] = losses.pop(output)
    assert not differences(upgrade(old), today)
