"""The flags, progress messages and signal handling that every training command shares."""

import contextlib
import functools
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import attrs
import click

import tapeloom as tl
from tapeloom.extend import Strategy, registry


@attrs.frozen
class TrainingOptions:
    """The shared flags. `stop` is the callback that Ctrl-C and SIGTERM cancel."""

    max_steps: int | None = None
    max_epochs: int | None = None
    max_seconds: float | None = None
    save_every: int | None = None
    seed: int = 0
    threads: int | None = None
    backend: str | None = None
    allow_changes: bool = False
    strategy: Strategy = attrs.Factory(Strategy)
    stop: "tl.callbacks.Cancellation" = attrs.Factory(lambda: tl.callbacks.Cancellation())
    precision: str | None = None

    @property
    def for_load(self) -> dict[str, Any]:
        """The flags that `tl.load` takes."""
        return {"precision": self.precision, "backend": self.backend, "threads": self.threads}

    @property
    def for_model(self) -> dict[str, Any]:
        """The flags that `tl.Model` takes."""
        # A released plugin may pass these to a function of its own, which knows no precision.
        given = {} if self.precision is None else {"precision": self.precision}
        return {"seed": self.seed, "backend": self.backend, "threads": self.threads, **given}

    @property
    def for_fit(self) -> dict[str, Any]:
        """The flags that `Trainer.fit` takes."""
        names = "max_steps", "max_epochs", "max_seconds", "save_every", "allow_changes"
        return {name: getattr(self, name) for name in names}

    def say(self, message: str) -> None:
        """Print progress on standard error, from one rank only."""
        if self.strategy.rank == 0:
            click.echo(message, err=True)


precision_option = click.option(
    "--precision",
    type=click.Choice(["float32", "mixed"]),
    help="mixed, for faster 16-bit matrix products with 32-bit sums.",
)
_FLAGS = [
    click.option("--max-steps", type=click.IntRange(0), help="Stop at this total of steps."),
    click.option("--max-epochs", type=click.IntRange(0), help="Stop at this total of epochs."),
    click.option("--max-seconds", type=click.FloatRange(0), help="Stop after training this long."),
    click.option("--save-every", type=click.IntRange(1), help="Steps between checkpoints."),
    click.option("--seed", type=click.IntRange(0), default=0, help="Decides all randomness."),
    click.option("--threads", type=click.IntRange(1), help="By default, every usable core."),
    click.option("--backend", help="numpy, numba or cupy. By default, the fastest for the CPU."),
    precision_option,
    click.option("--strategy", help="mpi, to share the run among the ranks of mpiexec."),
    click.option("--allow-changes", is_flag=True, help="Resume although data or settings differ."),
]


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared flags to a command, which gets them as `options`."""

    @functools.wraps(command)
    def wrapper(*, strategy: str | None, **arguments: Any) -> None:
        names = attrs.fields_dict(TrainingOptions).keys() & arguments.keys()
        team = registry.find("strategies", strategy)() if strategy else Strategy()
        options = TrainingOptions(strategy=team, **{name: arguments.pop(name) for name in names})
        with (
            _reporting_from_rank_zero(team),
            _stopping_on_signals(options) as received,
            team.together(),
        ):
            command(options=options, **arguments)
        if received:
            options.say("Stopped. Run the same command again to carry on from the last save.")

    for flag in reversed(_FLAGS):
        wrapper = flag(wrapper)
    return wrapper


def recipe_options(recipe: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a flag for each field of an attrs class."""

    def add_flags(command: Callable[..., None]) -> Callable[..., None]:
        for field in reversed(attrs.fields(recipe)):
            command = click.option(
                f"--{field.name.replace('_', '-')}",
                default=field.default,
                is_flag=True if field.type is bool else None,
                help=field.metadata["help"],
            )(command)
        return command

    return add_flags


@contextlib.contextmanager
def _reporting_from_rank_zero(team: Strategy) -> Iterator[None]:
    """Silence warnings and errors on all ranks but 0, which reports every rank's errors."""
    if team.rank == 0:
        yield
        return
    with warnings.catch_warnings(action="ignore", category=tl.TapeloomWarning):
        try:
            yield
        except (tl.TapeloomError, OSError, MemoryError, click.ClickException):
            raise click.exceptions.Exit(1) from None


@contextlib.contextmanager
def _stopping_on_signals(options: TrainingOptions) -> Iterator[list[int]]:
    """Let the first signal finish the step and save. A second one acts as it usually does."""
    received: list[int] = []
    before: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(number: int, frame: FrameType | None) -> None:
        received.append(number)
        options.stop.cancel()
        restore()

    if threading.current_thread() is threading.main_thread():
        before = {
            number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
    try:
        yield received
    finally:
        restore()
