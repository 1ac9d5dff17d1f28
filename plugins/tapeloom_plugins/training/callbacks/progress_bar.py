"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from tqdm import tqdm

import tapeloom as tl


class Bar(tqdm):  # type: ignore[type-arg]
    """A bar that is safe in a host program."""

    monitor_interval = 0  # Otherwise tqdm leaves a thread running in the host program.


def _describe(record: Mapping[str, float]) -> str:
    return "  ".join(
        f"{key} {value:.4f}" if isinstance(value, float) else f"{key} {value}"
        for key, value in record.items()
    )


@attrs.define
class ProgressBar(tl.Callback):
    """Show a bar on a terminal, and a line for each record anywhere, as `describe` words it."""

    describe: Callable[[Mapping[str, float]], str] = _describe
    _bar: Any = attrs.field(default=None, init=False, repr=False)

    def on_start(self, trainer: tl.Trainer) -> None:
        if trainer.strategy.rank == 0 and trainer.fitting is not None:
            total, done = trainer.fitting.limits.steps, trainer.progress.steps
            self._bar = Bar(total=total, initial=done, unit="step", disable=None, leave=False)

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            self._bar.update()

    def on_record(self, trainer: tl.Trainer, record: dict[str, float]) -> None:
        if self._bar is not None:
            self._bar.write(self.describe(record), file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
