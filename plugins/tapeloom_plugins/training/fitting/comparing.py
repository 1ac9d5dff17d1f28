"""Telling whether two snapshots belong to the same run, and if not, how they differ."""

import attrs

import tapeloom as tl
from tapeloom.extend import describe, differences, rebuild
from tapeloom.internal import describe_graph, rebuild_graph, weights_digest, well_formed

_MOST_LISTED = 8


@attrs.frozen
class RunChanges:
    """How one run differs from another, in sentences such as `optimizer.lr was 0.1 and is now 1`.

    Attributes:
        graph: In the layers, their wiring or the dtype. A run cannot carry on across these.
        settings: In the seed, the precision or the trainer's settings.
        data: In the training or validation data.
        start: In the weights that the run began from.
    """

    graph: list[str]
    settings: list[str]
    data: list[str]
    start: list[str] = attrs.Factory(list)

    def check(self, *, allow_changes: bool = False) -> None:
        """Raise `UsageError` unless the one run may carry on from the other."""
        if self.graph:
            raise _refusal(self.graph, "take its weights with tapeloom.load_weights(partial=True)")
        if (changes := self.settings + self.data + self.start) and not allow_changes:
            raise _refusal(changes, "pass allow_changes=True (--allow-changes)")


def _refusal(changes: list[str], remedy: str) -> tl.UsageError:
    more = f"; and {len(changes) - _MOST_LISTED} more" if len(changes) > _MOST_LISTED else ""
    return tl.UsageError(
        f"This is not the run that was saved: {'; '.join(changes[:_MOST_LISTED])}{more}. "
        f"To carry on from it all the same, {remedy}. To start afresh, use another run folder."
    )


def compare_runs(saved: tl.Snapshot, live: tl.Snapshot) -> RunChanges:
    """Compare an upgraded snapshot of a trainer with a fresh one. Progress is not compared."""
    with well_formed():
        # Rebuilding fills in settings that were added, with defaults, since the save.
        graph = describe_graph(rebuild_graph(saved["graph"])) | {"dtype": saved["dtype"]}
        settings = describe(rebuild(saved["trainer"]["settings"])) | _model_settings(saved)
        data = saved["trainer"]["progress"].get("data")
    live_graph = live["graph"] | {"dtype": live["dtype"]}
    # Parameters' shapes follow from the layers' settings, and would only bury the cause.
    causes = differences(graph | {"parameters": {}}, live_graph | {"parameters": {}}, "graph")
    structure = causes or differences(graph, live_graph, "graph")
    return RunChanges(
        structure,
        differences(settings, live["trainer"]["settings"] | _model_settings(live)),
        [] if data is None else differences(data, live["trainer"]["progress"]["data"], "data"),
        []
        if structure or _may_carry_on(saved, live)
        else ["the model's first weights are other ones"],
    )


def _model_settings(snapshot: tl.Snapshot) -> dict[str, object]:
    return {"seed": snapshot["seed"], "precision": snapshot.get("precision", "float32")}


def _may_carry_on(saved: tl.Snapshot, live: tl.Snapshot) -> bool:
    """Whether the live run began from the saved one's first weights, or from its present ones."""
    began = [snapshot["trainer"].get("first_weights") for snapshot in (saved, live)]
    return None in began or began[0] == began[1] or holds_first_weights(saved, live)


def holds_first_weights(saved: tl.Snapshot, live: tl.Snapshot) -> bool:
    """Whether the live run began from a set of weights that `saved` holds."""
    first, order = live["trainer"].get("first_weights"), live["parameters"]
    with well_formed():
        sets = [saved["parameters"], *saved["kept"].values()]
        return any(weights_digest({k: weights[k] for k in order}) == first for weights in sets)
