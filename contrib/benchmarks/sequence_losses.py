"""The built-in CTC and CRF, which are scans, behind one `Dense` layer: rows of `recurrences.py`."""

from types import SimpleNamespace

import numpy as np

import tapeloom as tl

FEATURES, CLASSES = 26, 30


def _frames(rows: int, time: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).standard_normal((rows, time, FEATURES))}


def _recogniser(**options: object) -> tl.Model:
    x = tl.Input("x", ("batch", "time", FEATURES))
    return tl.Model(x, tl.layers.Dense(CLASSES)(x, name="head"), **options)


def _labelled(rows: int, time: int, labels: int) -> tuple[object, np.ndarray]:
    return _frames(rows, time), np.random.default_rng(1).integers(1, CLASSES, (rows, labels))


def _tagger(tags: int, **options: object) -> tl.Model:
    x = tl.Input("x", ("batch", "time", FEATURES))
    scores = tl.layers.CRFScores()(tl.layers.Dense(tags)(x, name="head"), name="crf")
    return tl.Model(x, scores, **options)


def _tagged(rows: int, time: int, tags: int) -> tuple[object, np.ndarray]:
    return _frames(rows, time), np.random.default_rng(1).integers(tags, size=(rows, time))


LOSSES = {
    "ctc": SimpleNamespace(build=_recogniser, data=_labelled, LOSS="ctc"),
    "crf": SimpleNamespace(build=_tagger, data=_tagged, LOSS="crf"),
}
