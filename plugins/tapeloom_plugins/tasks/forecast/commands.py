"""`tapeloom forecast`."""

import datetime
from collections.abc import Callable
from typing import Any

import attrs
import click

import tapeloom as tl
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import TrainingOptions, training_options
from tapeloom_plugins.tasks.forecast.clock import Clock, spell
from tapeloom_plugins.tasks.forecast.forecaster import Forecaster, check_destination
from tapeloom_plugins.tasks.forecast.results import Forecast
from tapeloom_plugins.tasks.table_files import ReadingOptions, reading_options, wide, write_csv
from tapeloom_plugins.tasks.table_files.options import wide_option

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)
_max_gap_option = click.option(
    "--max-gap", type=click.IntRange(0), help="Steps to fill in a gap. By default, as in training."
)


def _loading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that are arguments of `Forecaster.load`."""
    threads = click.option("--threads", type=click.IntRange(1), help="By default, every core.")
    backend = click.option("--backend", help="By default, the fastest for the CPU.")
    return _max_gap_option(backend(threads(command)))


@click.group()
def forecast() -> None:
    """Train a forecaster on a table, and use it."""


def _levels(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float]:
    return [_SHARE(level, parameter, context) for level in (text.split(",") if text else [])]


@forecast.command()
@click.argument("file")
@click.option("--target", metavar="COL", help="The column to forecast. Needed without --wide.")
@click.option("--horizon", required=True, type=click.IntRange(1), help="Steps to forecast.")
@click.option("--run", required=True, metavar="DIR", help="The folder to save in and resume from.")
@click.option("--time", multiple=True, metavar="COL", help="Or year,month,day. Found if not given.")
@click.option("--no-time", is_flag=True, help="Take each row as one step, in the file's order.")
@click.option("--series", metavar="COL", help="The column that tells several series apart.")
@click.option("--covariates", multiple=True, metavar="COL,...", help="By default, all that fit.")
@click.option("--no-covariates", is_flag=True, help="Use only the target and the time.")
@click.option("--future", multiple=True, metavar="COL", help="A column that is known in advance.")
@click.option("--quantiles", callback=_levels, metavar="Q,...", help="Intervals, as in 0.1,0.9.")
@click.option("--window", type=click.IntRange(1), help="Steps to look back. By default up to 384.")
@click.option("--season", type=click.IntRange(1), help="Steps in a cycle. Found if not given.")
@click.option("--units", type=click.IntRange(1), default=32, help="The network's size.")
@click.option("--validation", type=_SHARE, default=0.15, help="The share kept back, at the end.")
@click.option("--max-gap", type=click.IntRange(0), default=3, help="Steps to fill in a gap.")
@click.option(
    "--absent", type=click.Choice(["gap", "zero"]), help="A step with no row. Found if not given."
)
@json_option
@wide_option
@reading_options
@training_options
def train(
    file: str,
    run: str,
    time: tuple[str, ...],
    no_time: bool,
    covariates: tuple[str, ...],
    no_covariates: bool,
    as_json: bool,
    reading: ReadingOptions,
    options: TrainingOptions,
    **settings: Any,
) -> None:
    """Train on FILE, and report the errors on its last rows beside baselines."""
    if (time and no_time) or (covariates and no_covariates):
        raise tl.UsageError("--no-time and --no-covariates exclude --time and --covariates.")
    if reading.wide == (settings["target"] is not None):
        raise click.UsageError("Give either --target, or --wide if each row is a series.")
    if reading.wide:
        settings["target"] = wide.VALUE
    forecaster = Forecaster(
        time=() if no_time else time or None,
        covariates=() if no_covariates else covariates or None,
        **options.for_model,
        **settings,
    )
    try:
        evaluation = forecaster.fit(
            file,
            reading=reading,
            checkpoints=run,
            callbacks=[_Introduction(options), options.stop, tl.callbacks.ProgressBar()],
            strategy=options.strategy,
            **options.for_fit,
        )
    except tl.UsageError as error:
        if "the run that was saved: graph." in str(error):
            raise tl.UsageError(
                f"{run} holds a model of another shape. A run cannot change its task, horizon, "
                "window, covariates, quantiles or units. Use another run folder, or "
                "`tapeloom forecast retrain` if only rows were appended."
            ) from error
        if "data.training.contents was" not in str(error):
            raise
        raise tl.UsageError(
            f"{error} If rows were appended, use: tapeloom forecast retrain {run} {file} "
            "--out model.tape"
        ) from error
    if options.strategy.rank == 0:
        if as_json:
            print_json(evaluation.as_dict())
        else:
            click.echo(evaluation)


@forecast.command()
@click.argument("model")
@click.argument("file")
@_loading_options
@reading_options
def predict(model: str, file: str, reading: ReadingOptions, **loading: Any) -> None:
    """Write the forecast that follows FILE's last row, as CSV."""
    result = Forecaster.load(model, **loading).predict(file, reading=reading)
    _write(result)


@forecast.command()
@click.argument("model")
@click.argument("file")
@click.option("--start", required=True, type=click.IntRange(0), metavar="ROW", help="From 0.")
@_loading_options
@json_option
@reading_options
def backtest(
    model: str, file: str, start: int, as_json: bool, reading: ReadingOptions, **loading: Any
) -> None:
    """Forecast from data row ROW and each later one, as CSV, and report the errors."""
    result = Forecaster.load(model, **loading).backtest(file, start, reading=reading)
    if as_json:
        print_json(result.errors.as_dict() | {"coverage": result.coverage, "notes": result.notes})
        return
    _write(result)
    click.echo(result.errors, err=True)
    for level, share in result.coverage.items():
        click.echo(f"{share:.1%} of actual values are at or below q{level:g}.", err=True)


@forecast.command()
@click.argument("model")
@click.argument("file")
@click.option("--out", required=True, metavar="FILE", help="Where to save the better model.")
@_max_gap_option
@json_option
@reading_options
@training_options
def retrain(
    model: str,
    file: str,
    out: str,
    max_gap: int | None,
    as_json: bool,
    reading: ReadingOptions,
    options: TrainingOptions,
) -> None:
    """Train MODEL further on FILE, its old and new rows, and keep the better of the two."""
    if options.save_every or options.seed or options.strategy.size > 1:
        raise tl.UsageError(
            "Retraining is one short run with the model's own seed, so it takes no --save-every, "
            "--seed or --strategy."
        )
    check_destination(out)
    forecaster = Forecaster.load(model, max_gap=max_gap, **options.for_load)
    result = forecaster.retrain(
        file,
        reading=reading,
        max_steps=options.max_steps,
        max_epochs=options.max_epochs,
        max_seconds=options.max_seconds,
        cancel=options.stop.event,
        callbacks=[tl.callbacks.ProgressBar()],
    )
    if result.new is not None:
        forecaster.save(out)
    if as_json:
        new = result.new and result.new.as_dict()
        print_json({"replaced": result.replaced, "old": result.old.as_dict(), "new": new})
    else:
        click.echo(result)
    if result.new is None:
        raise click.ClickException(f"Retraining was stopped, so {out} was not written.")


@attrs.frozen
class _Introduction(tl.Callback):
    """Says what was made of the table, before the first step."""

    options: TrainingOptions

    def on_start(self, trainer: tl.Trainer) -> None:
        saved = trainer.model.metadata["forecast"]
        settings, recipe = saved["settings"], saved["recipe"]
        self.options.say(
            f"Forecasting {settings['target']} in {len(recipe['latest']):,} series, "
            f"{settings['horizon']} steps of {Clock.from_plain(recipe['clock'])} "
            f"from the last {recipe['window']}.\n"
            f"Time: {', '.join(settings['time']) or 'the order of the rows'}. "
            f"Calendar: {', '.join(recipe['cycles']) or 'none'}. "
            f"Covariates: {', '.join(settings['covariates']) or 'none'}."
            + (f" Known in advance: {', '.join(settings['future'])}." if settings["future"] else "")
        )


def spelled_times(result: Forecast) -> list[str]:
    """Return a forecast's times as text: local, or as in `2024-07-01 13:00:00+02:00`."""
    if result.time is None or result.local_time is None or result.on_local_calendar:
        return spell(result.columns()["time"])
    pairs = zip(result.local_time.tolist(), (result.local_time - result.time).tolist(), strict=True)
    return [str(time.replace(tzinfo=datetime.timezone(offset))) for time, offset in pairs]


def _write(result: Forecast) -> None:
    columns = result.columns()
    cells = [
        spelled_times(result) if name == "time" else array.tolist()
        for name, array in columns.items()
    ]
    write_csv(list(columns), zip(*cells, strict=True))
