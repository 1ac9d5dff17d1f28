"""Converting a snapshot to the keys of a version 10 net."""

import warnings
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, model_from_snapshot, rebuild, upgrade
from tapeloom_plugins.formats.recur import fields as keys
from tapeloom_plugins.formats.recur.adagrad import RecurAdagrad
from tapeloom_plugins.formats.recur.alphabets import as_lines
from tapeloom_plugins.formats.recur.cell import RecurCell, RecurClockwork
from tapeloom_plugins.formats.recur.layout import join
from tapeloom_plugins.formats.recur.training import DEFAULT_DEPTH, RATES

_PRESENCE_FLAGS = keys.HAS_TRAINING | keys.HAS_BOTTOM_LAYER
_ADAPTIVE_FLAG = 64
_TEXT_ADVICE = "For a text model that recur can read, use `tapeloom text train --recur`."


def export_net(snapshot: tl.Snapshot, *, approximate: bool) -> keys.Fields:
    """Return the keys in recur's order, or say why recur cannot express the model."""
    model = model_from_snapshot(snapshot, backend="numpy")
    *bottom, rnn, head = _chain(model)
    cell = _checked_cell(rnn, approximate)
    roles = _roles(model, rnn)
    live = cell.units - getattr(cell, "spare_units", 0)
    roles = {role: array[:live] for role, array in roles.items()}
    roles["weight_hh"] = roles["weight_hh"][:, :live]
    roles["bias_penalty"] = np.full(live, -getattr(cell, "penalty", 0.0))
    ih = join(roles, ("weight_hh", "weight_ih"), bias_slot=True)
    outputs = _roles(model, head)
    ho = join(outputs | {"weight": outputs["weight"][:, :live]}, ("weight",), bias_slot=False)

    record = _record(model, upgrade(snapshot), rnn, head, bottom)
    present = keys.HAS_TRAINING * ("depth" in record) | keys.HAS_BOTTOM_LAYER * len(bottom)
    fields = {
        keys.VERSION_KEY: keys.VERSION,
        "net.i_size": len(ih),
        "net.h_size": len(ho),
        "net.o_size": ho.shape[1],
        "net.input_size": roles["weight_ih"].shape[1],
        "net.hidden_size": live,
        "net.output_size": len(outputs["weight"]),
        "net.ih_size": ih.size,
        "net.ho_size": ho.size,
        "net.generation": record["generation"] % 2**32,
        "net.flags": record["flags"] & ~_PRESENCE_FLAGS | keys.OWNS_WEIGHTS | present,
        "net.presynaptic_noise": cell.noise,
        "net.activation": _activation_id(rnn),
        "net.rng": np.array(record["rng"], np.uint64),
        "net.ih_weights": ih.ravel(),
        "net.ho_weights": ho.ravel(),
    }
    if record["metadata"] is None and "text" in model.metadata:
        record["metadata"] = _alphabet(model, fields["net.output_size"], shifted=bool(bottom))
    if (text := record["metadata"]) is not None:
        raw = text.encode() if isinstance(text, str) else text
        fields["net.metadata"] = np.frombuffer(raw + b"\0", np.uint8)
    if "depth" in record:
        fields |= {"bptt.depth": record["depth"], "bptt.index": record["index"] % record["depth"]}
        fields |= {f"bptt.{name}": record[name] for name in RATES}
    for node in bottom:
        fields |= _bottom_fields(_roles(model, node), record)
    return fields


def _alphabet(model: tl.Model, outputs: int, *, shifted: bool) -> str | None:
    """Return the metadata string of a text model that did not come from recur."""
    inputs = int(model.graph.inputs[0].shape[-1] or 0)
    if (lines := as_lines(model.metadata["text"], inputs, outputs, shifted=shifted)) is None:
        message = f"This net leaves out the alphabet, whose rules are not recur's. {_TEXT_ADVICE}"
        warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
    return lines


def _refuse(reason: str, *advice: str) -> tl.UsageError:
    refusal = f"recur cannot express this model: {reason}. Save it as .tape."
    return tl.UsageError(" ".join([refusal, *advice]))


def _chain(model: tl.Model) -> tuple[Node, ...]:
    """Return the bottom layer if there is one, the hidden layer and the output layer."""
    graph = model.graph.pruned()
    nodes, dense = graph.nodes, tl.layers.Dense
    sources = [tuple(source.name for source in graph.inputs), *(node.outputs for node in nodes)]
    in_a_row = sources == [*(node.inputs for node in nodes), tuple(graph.outputs.values())]
    nodes = tuple(node for node in nodes if type(node.layer) is not tl.layers.Dropout)
    kinds: list[type] = [type(node.layer) for node in nodes]
    if RecurClockwork in kinds:
        raise _refuse("version 10 has no clockwork")
    if (
        kinds[:-2] not in ([], [dense])
        or kinds[-2:] not in ([RecurCell, dense], [tl.layers.RNN, dense])
        or not in_a_row
        or any(len(names) != 1 for names in sources)
    ):
        raise _refuse(
            "it takes an optional Dense, an RNN or RecurCell and a Dense, in a row, "
            f"but this has {', '.join(map(str, nodes)):.200}",
            *([_TEXT_ADVICE] if "text" in model.metadata else []),
        )
    layers: list[Any] = [node.layer for node in nodes]
    if layers[-1].activation not in (None, tl.activations.Identity()):
        raise _refuse(f"{nodes[-1]} has an activation")
    if len(nodes) == 3 and layers[0].activation != tl.activations.ReLU():
        raise _refuse(f"version 10 applies relu to the bottom layer, and {nodes[0]} does not")
    return nodes


def _checked_cell(node: Node, approximate: bool) -> tl.Cell:
    cell = node.layer
    assert isinstance(cell, tl.Cell)
    if cell.bidirectional or cell.reverse or not cell.return_sequences:
        raise _refuse(f"{node} does not run forward and give every step")
    if isinstance(cell, RecurCell) and not approximate:
        latest = RecurCell(cell.units)
        names = ("bias", "penalty", "input_limit", "hidden_limit", "spare_units")
        if older := [name for name in names if getattr(cell, name) != getattr(latest, name)]:
            raise tl.UsageError(
                f"recur's version 10 would compute {node} differently on large inputs, because "
                f"of its {', '.join(older)}. Save it as .tape, or accept that with "
                "tapeloom.save(..., approximate=True)."
            )
    return cell


def _activation_id(node: Node) -> int:
    activation = attrs.asdict(node.layer, recurse=False)["activation"]
    for number, name in keys.ACTIVATIONS.items():
        if activation == tl.Activation.resolve(name):
            return number
    raise _refuse(f"{node} has {activation}, not one of {', '.join(keys.ACTIVATIONS.values())}")


def _roles(model: tl.Model, node: Node) -> dict[str, tl.Array]:
    arrays = model.parameters.on_host()
    return {
        role: arrays[use.name].T if use.transposed else arrays[use.name]
        for role, use in node.parameters.items()
    }


def _record(
    model: tl.Model, snapshot: tl.Snapshot, rnn: Node, head: Node, bottom: list[Node]
) -> dict[str, Any]:
    """Return the settings to store: a trainer's, or else those imported, or else defaults."""
    imported = model.metadata.get("recur", {})
    generator = np.random.SeedSequence(model.seed).generate_state(4, np.uint64).tolist()
    record = {"generation": 0, "flags": 0, "metadata": None, "rng": generator}
    if not imported or "trainer" in snapshot:
        record |= {"depth": DEFAULT_DEPTH, "index": 0, **RATES}
    record |= imported
    if "trainer" not in snapshot:
        return _with_threshold(record, model, rnn)
    record["generation"] += snapshot["trainer"]["progress"]["steps"]
    settings = rebuild(snapshot["trainer"]["settings"])
    settings["plan"] = tl.Plan(**settings["plan"])
    # Which group has which parameter is not stored, but follows from the plan.
    optimizers = {
        parameter: rebuild(snapshot["trainer"]["groups"][name])
        for name, group in tl.Trainer(model, **settings).groups.items()
        for parameter in group.parameters
    }
    main = optimizers.get(rnn.parameters["weight_hh"].name)
    if isinstance(main, tl.optimizers.SGD):
        record.update(momentum=main.momentum, momentum_weight=main.momentum_weight)
    if isinstance(main, tl.optimizers.SGD | RecurAdagrad) and main.lr:
        record["learn_rate"] = main.lr
        for key, node in zip(("ho_scale", "learn_rate_scale"), (head, *bottom), strict=False):
            own = optimizers.get(node.parameters["weight"].name)
            record[key] = own.lr / main.lr if own else 0.0
    return _with_threshold(record, model, rnn)


def _with_threshold(record: dict[str, Any], model: tl.Model, rnn: Node) -> dict[str, object]:
    """Store an adapted threshold as recur does: its square, times the learning rate."""
    threshold = _roles(model, rnn).get("vanishing_threshold")
    if threshold is None or "learn_rate" not in record:
        return record
    factor = float(threshold[0]) ** 2 * record["learn_rate"]
    return record | {"min_error_factor": factor, "flags": record["flags"] | _ADAPTIVE_FLAG}


def _bottom_fields(roles: dict[str, tl.Array], record: dict[str, object]) -> keys.Fields:
    matrix = join(roles, ("weight",), bias_slot=False)
    return {
        "bottom_layer.input_size": roles["weight"].shape[1],
        "bottom_layer.output_size": len(roles["weight"]),
        "bottom_layer.i_size": len(matrix),
        "bottom_layer.o_size": matrix.shape[1],
        "bottom_layer.learn_rate_scale": record.get("learn_rate_scale", 1.0),
        "bottom_layer.overlap": record.get("overlap", 0),
        "bottom_layer.weights": matrix.ravel(),
    }
