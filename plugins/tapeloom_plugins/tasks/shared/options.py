"""The arguments that a task passes on to `tl.Model` and to `Trainer.fit`."""

import os
from collections.abc import Sequence
from typing import TypedDict

import tapeloom as tl


class Placement(TypedDict, total=False):
    """Those of `tl.Model`."""

    seed: int
    precision: str | None
    backend: str | None
    threads: int | None


class FitOptions(TypedDict, total=False):
    """Those of `Trainer.fit`."""

    max_steps: int | None
    max_epochs: int | None
    max_seconds: float | None
    callbacks: Sequence[tl.Callback]
    checkpoints: str | os.PathLike[str] | None
    save_every: int | None
    allow_changes: bool
