"""Converting between recur's padded (source, target) matrices and a model's parameters."""

from collections.abc import Mapping

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.recur.fields import Fields, padded


def has_spare_weights(fields: Fields) -> bool:
    """Whether the net has weights into spare units that affect its result.

    Spare units are the padding and the bias slot of recur's hidden layer. They give no output, but
    before version 8 they count in the sum that the hidden layer's soft clip limits.
    """
    bias, units = fields["net.bias"], fields["net.hidden_size"]
    matrix = fields["net.ih_weights"].reshape(fields["net.i_size"], -1)
    used = matrix[: bias + units + fields["net.input_size"]]
    return "legacy.hidden_limit" in fields and bool(
        used[:, :bias].any() or used[:, bias + units :].any()
    )


def split(fields: Fields, ih: tl.Array, ho: tl.Array, units: int) -> dict[str, tl.Array]:
    """Return the parameters of `rnn` and `head`, given the weights or arrays shaped like them.

    `units` may include spare ones: the padding, and then the bias slot.
    """
    bias, live = fields["net.bias"], fields["net.hidden_size"]
    ih = np.roll(ih.reshape(fields["net.i_size"], -1), -bias, axis=1)[:, :units]
    ho = ho.reshape(fields["net.h_size"], -1)[:, : fields["net.output_size"]]

    def from_units(matrix: tl.Array) -> tl.Array:
        return np.pad(matrix[bias : bias + live].T, [(0, 0), (0, units - live)])

    return {
        "rnn.weight_ih": ih[bias + live :][: fields["net.input_size"]].T,
        "rnn.weight_hh": from_units(ih),
        "head.weight": from_units(ho),
    } | ({"rnn.bias_ih": ih[0], "head.bias": ho[0]} if bias else {})


def split_bottom(fields: Fields) -> dict[str, tl.Array]:
    """Return the parameters of `bottom`."""
    bias, inputs = fields["net.bias"], fields["bottom_layer.input_size"]
    matrix = fields["bottom_layer.weights"].reshape(fields["bottom_layer.i_size"], -1)
    matrix = matrix[:, : fields["bottom_layer.output_size"]]
    return {"bottom.weight": matrix[bias : bias + inputs].T} | (
        {"bottom.bias": matrix[0]} if bias else {}
    )


def join(roles: Mapping[str, tl.Array], weights: tuple[str, ...], *, bias_slot: bool) -> tl.Array:
    """Return one layer's matrix: a row of biases, then each of `weights` transposed, padded."""
    targets = len(roles[weights[0]])
    biases = sum((a for role, a in roles.items() if role.startswith("bias")), np.zeros(targets))
    used = np.vstack([biases, *(roles[role].T for role in weights)])
    matrix = np.zeros((padded(len(used)), padded(bias_slot + targets)), "<f4")
    matrix[: len(used), bias_slot : bias_slot + targets] = used
    return matrix
