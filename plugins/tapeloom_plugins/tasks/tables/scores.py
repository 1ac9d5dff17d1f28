"""How well outputs match targets, as figures and as cards of a report."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.tables.calibration import log_loss
from tapeloom_plugins.tasks.tables.target import Target

_MOST_POINTS = 500


def score(target: Target, outputs: tl.Array, actual: tl.Array) -> dict[str, float]:
    """Return errors in the target's own units, and that of the best constant on these rows."""
    if target.classes:
        return {
            "rows": len(actual),
            "accuracy": float((outputs.argmax(axis=1) == actual).mean()),
            "log_loss": log_loss(outputs, actual, None),
            "baseline_accuracy": int(np.bincount(actual).max()) / len(actual),
        }
    standard = (actual - target.mean) / target.scale
    errors = outputs[:, 0] - standard
    return {
        "rows": len(actual),
        "rmse": float(np.sqrt((errors**2).mean())) * target.scale,
        "mae": float(np.abs(errors).mean()) * target.scale,
        "baseline_rmse": float(standard.std()) * target.scale,
    }


def verdict(scores: dict[str, float]) -> str:
    """Put scores into a sentence, and say so if the model is of no use."""
    if "accuracy" in scores:
        figures = (
            f"Accuracy {scores['accuracy']:.4f} on {scores['rows']:,} rows, against "
            f"{scores['baseline_accuracy']:.4f} for always choosing the commonest class."
        )
    else:
        figures = (
            f"RMSE {scores['rmse']:.4g} (MAE {scores['mae']:.4g}) on {scores['rows']:,} rows, "
            f"against {scores['baseline_rmse']:.4g} for always predicting their mean."
        )
    return figures + _warning(scores)


def _warning(scores: dict[str, float]) -> str:
    if "accuracy" in scores:
        wins = scores["accuracy"] > scores["baseline_accuracy"]
    else:
        wins = scores["rmse"] < scores["baseline_rmse"]
    return "" if wins else " The model does no better than that."


def cards(target: Target, outputs: tl.Array, actual: tl.Array) -> dict[str, object]:
    """Return what `tapeloom report` draws, for `metadata["report"]`."""
    scores = score(target, outputs, actual)
    cells: list[list[str | float]] = [["", "model", "baseline"]]
    for key in ("accuracy", "log_loss") if target.classes else ("rmse", "mae"):
        cells.append([key, scores[key], scores.get(f"baseline_{key}", "")])
    sentence = (
        f"Measured on {len(actual):,} held-out rows. The baseline always predicts "
        f"{'the commonest class' if target.classes else 'their mean'}."
    )
    shown: dict[str, object] = {"scores": {"cells": cells, "verdict": sentence + _warning(scores)}}
    if size := len(target.classes):
        counts = np.bincount(actual * size + outputs.argmax(axis=1), minlength=size * size)
        shown["confusion"] = {"labels": list(target.classes), "counts": counts.reshape(size, size)}
    else:
        rows = slice(None, None, -(-len(actual) // _MOST_POINTS))
        predicted = outputs[rows, 0] * target.scale + target.mean
        shown["scatter"] = {"actual": actual[rows].tolist(), "predicted": predicted.tolist()}
    return shown


def shareable(metadata: dict[str, object]) -> dict[str, object]:
    """Return a table model's metadata without the rows of its chart and the notes of training."""
    match metadata:
        case {"table": {"features": _}, "report": dict(report)}:
            kept = {key: report[key] for key in report if key not in ("scatter", "notes")}
            return metadata | {"report": kept}
    return metadata
