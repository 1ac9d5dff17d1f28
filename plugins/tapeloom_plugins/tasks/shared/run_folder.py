"""Looking into a run folder before training starts."""

import os
from pathlib import Path

import tapeloom as tl


def saved_model(folder: str | os.PathLike[str] | None) -> tl.Model | None:
    """Return the model of the run that `folder` holds, or None if a new run would start there.

    A task reads its metadata, so as to encode new data exactly as the run's first data was.
    """
    if not isinstance(folder, str | os.PathLike) or not folder:
        return None  # `fit` refuses whatever is not a path.
    if not any(Path(folder).glob("*.tape")):
        return None
    return tl.load(folder, backend="numpy")
