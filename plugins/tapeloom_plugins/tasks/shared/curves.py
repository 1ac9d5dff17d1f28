"""A run's learning curve, and the step on it at which the weights for use were taken."""

import tapeloom as tl
from tapeloom.extend import take_snapshot


def kept_step(snapshot: tl.Snapshot) -> int:
    """Return the step that a trainer's weights for use come from, before any refit."""
    progress = snapshot["trainer"]["progress"]
    if "best" in snapshot.get("kept", {}):
        for state in progress.get("callbacks", {}).values():
            match state:
                case {"best_step": int(step)}:
                    return step
                case {"waited": int(records)} if records < len(progress["history"]):
                    return int(progress["history"][-1 - records]["step"])
    return int(progress["steps"])


def model_with_curve(trainer: tl.Trainer) -> tl.Model:
    """Return the model for use, with the curve that a report of its file would otherwise lack."""
    model = trainer.best_model()
    model.metadata.setdefault("report", {}).update(
        history=[dict(record) for record in trainer.progress.history],
        kept_step=kept_step(take_snapshot(trainer)),
    )
    return model
