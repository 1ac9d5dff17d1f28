"""The network of a table model: one stack of dense layers, or the mean of several."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Unpack

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.shared.sizes import check_network_fits

if TYPE_CHECKING:
    from tapeloom_plugins.tasks.tables.recipe import TableRecipe


def new_trainer(
    recipe: "TableRecipe",
    inputs: int,
    classes: int,
    strategy: Strategy | str | None,
    members: int = 1,
    intervals: int = 0,
    **options: Unpack[Placement],
) -> tl.Trainer:
    """Return a trainer of a model whose output is the mean of `members` networks.

    They see the same batches, but each has its own first weights and its own loss, so that their
    errors differ and partly cancel. Every second one skips the first `intervals` inputs: those
    let a network learn thresholds, but also noise where the truth is smooth.

    With no `classes` the model is for regression. `options` are those of `tl.Model`.
    """
    units, layers = recipe.units, recipe.layers
    weights = (inputs + (layers - 1) * units) * units if layers else 0
    settings = f"members={members}, units={units} and layers={layers}"
    check_network_fits(settings, members * weights, members * (layers + 1))
    features = tl.Input("features", ("batch", inputs))
    prefixes = [f"member{index}." for index in range(members)] if members > 1 else [""]
    views = itertools.cycle([features, features[:, intervals:] if intervals else features])
    heads = [_member(recipe, next(views), classes or 1, prefix) for prefix in prefixes]
    output = tl.layers.Add()(*heads, name="total") / members if members > 1 else heads[0]
    loss = (tl.losses.CrossEntropy if classes else tl.losses.MSE)(scale=1 / members)
    return tl.Trainer(
        tl.Model(features, {"head": output}, **options),
        {f"{prefix}head": loss for prefix in prefixes},
        tl.optimizers.AdamW(lr=recipe.rate, weight_decay=recipe.weight_decay),
        strategy=strategy,
    )


def _member(
    recipe: "TableRecipe", features: tl.Input | tl.Tensor, outputs: int, prefix: str
) -> tl.Tensor:
    value = features
    for index in range(recipe.layers):
        hidden = tl.layers.Dense(recipe.units, recipe.activation)
        value = hidden(value, name=f"{prefix}hidden{index}")
        if recipe.dropout:
            value = tl.layers.Dropout(recipe.dropout)(value, name=f"{prefix}dropout{index}")
    head: tl.Tensor = tl.layers.Dense(outputs)(value, name=f"{prefix}head")
    return head


def with_outputs_scaled(weights: Mapping[str, tl.Array], factor: float) -> dict[str, tl.Array]:
    """Return a copy of a model's weights with which its outputs are `factor` times as large."""
    return {
        name: array * (factor if name.split(".")[-2:-1] == ["head"] else 1.0)
        for name, array in weights.items()
    }
