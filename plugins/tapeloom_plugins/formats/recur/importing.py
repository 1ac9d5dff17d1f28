"""Converting the checked keys of a version 10 net to a snapshot."""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom_plugins.formats.recur.alphabets import stored_settings, text_metadata
from tapeloom_plugins.formats.recur.cell import RecurCell, RecurClockwork
from tapeloom_plugins.formats.recur.fields import ACTIVATIONS, VERSION_KEY, Fields, has_group
from tapeloom_plugins.formats.recur.layout import has_spare_weights, split, split_bottom
from tapeloom_plugins.formats.recur.training import RATES, trainer_for


def import_net(fields: Fields, *, adaptive_depth: bool = False) -> tl.Snapshot:
    """Return the snapshot of a trainer or, if the file has no training state, of a model."""
    cell = _cell(fields)
    if adaptive_depth:
        cell = attrs.evolve(cell, vanishing_threshold=_threshold(fields), adaptive_depth=True)
    model = _model(fields, cell)
    if not has_group(fields, "bptt"):
        return take_snapshot(model)
    trainer = trainer_for(model)
    snapshot = take_snapshot(trainer)
    snapshot["trainer"]["environment"] = {}  # recur trained it, so there is no run to repeat.
    momenta = [fields.get(f"bptt.{matrix}_momentum") for matrix in ("ih", "ho")]
    if momenta[0] is not None and momenta[1] is not None and "velocity" in snapshot["optimizer"]:
        stored = split(fields, momenta[0], momenta[1], cell.units)
        for group in trainer.groups.values():
            # recur keeps the next step's share of the change, which is -lr·momentum·velocity.
            if (factor := group.lr * group.momentum) > 1e-20:
                for name in stored.keys() & group.parameters:
                    snapshot["optimizer"]["velocity"][name][...] = stored[name] / -factor
    return snapshot


def _threshold(fields: Fields) -> float:
    """Return the error at which recur stops going back. It stores its square, times the rate."""
    factor, rate = (
        fields.get(f"bptt.{key}") or RATES[key] for key in ("min_error_factor", "learn_rate")
    )
    return math.sqrt(abs(factor / rate))


def _cell(fields: Fields) -> RecurCell:
    live, cycles = fields["net.hidden_size"], fields["net.clockwork_cycles"]
    units = fields["net.h_size"] if has_spare_weights(fields) else live
    settings: dict[str, Any] = {
        "activation": ACTIVATIONS[fields["net.activation"]],
        "bias": bool(fields["net.bias"]),
        "noise": fields["net.presynaptic_noise"],
        "spare_units": units - live,
    }
    for name in ("penalty", "input_limit", "hidden_limit"):
        if f"legacy.{name}" in fields:
            settings[name] = fields[f"legacy.{name}"]
    if cycles < 2:
        return RecurCell(units, **settings)
    return RecurClockwork(units, cycles=cycles, **settings)


def _model(fields: Fields, cell: RecurCell) -> tl.Model:
    bottom, outputs = has_group(fields, "bottom_layer"), fields["net.output_size"]
    inputs = fields["bottom_layer.input_size" if bottom else "net.input_size"]
    weights = split(fields, fields["net.ih_weights"], fields["net.ho_weights"], cell.units)
    x = tl.Input("x", ("batch", "time", inputs))
    value: tl.Input | tl.Tensor = x
    if bottom:
        activation = None if "legacy.linear_bottom" in fields else "relu"
        value = tl.layers.Dense(fields["net.input_size"], activation, cell.bias)(x, name="bottom")
        weights |= split_bottom(fields)
    y = tl.layers.Dense(outputs, bias=cell.bias)(cell(value, name="rnn"), name="head")
    model = tl.Model(x, y, backend="numpy")
    for name, array in weights.items():
        model.parameters[name] = array
    model.metadata["recur"] = record = _record(fields)
    if text := text_metadata(stored_settings(record["metadata"]), inputs, outputs, shifted=bottom):
        model.metadata["text"] = text
    return model


def _record(fields: Fields) -> Fields:
    """Return the file's settings and metadata, which further training and export need."""
    metadata: object = None
    if "net.metadata" in fields:
        metadata = fields["net.metadata"].tobytes().removesuffix(b"\0")
        if metadata.decode(errors="ignore").encode() == metadata:
            metadata = metadata.decode()
    keys = ["net.generation", "net.flags", "bptt.depth", "bptt.index"]
    keys += [f"bptt.{name}" for name in RATES]
    keys += ["bottom_layer.learn_rate_scale", "bottom_layer.overlap"]
    return {
        "version": fields[VERSION_KEY],
        "metadata": metadata,
        "rng": fields["net.rng"].tolist(),
        **{key.partition(".")[2]: fields[key] for key in keys if key in fields},
    }
