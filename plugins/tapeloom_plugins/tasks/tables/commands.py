"""`tapeloom table train`, `predict` and `score`."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack, get_args

import click

import tapeloom as tl
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import TrainingOptions, recipe_options, training_options
from tapeloom_plugins.tasks.shared.announcing import ALREADY_ENDED, Announcement
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.table_files import ReadingOptions, reading_options, write_csv
from tapeloom_plugins.tasks.table_files.cells import counted, listed
from tapeloom_plugins.tasks.tables.model import TableModel
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.tasks.tables.run import TableRun
from tapeloom_plugins.tasks.tables.scores import verdict
from tapeloom_plugins.tasks.tables.target import Task


def _model_and_file(command: Callable[..., None]) -> Callable[..., None]:
    for decorator in (
        reading_options,
        click.option("--threads", type=click.IntRange(1), help="By default, every usable core."),
        click.option("--backend", default="numpy", help="numpy, which starts soonest, or another."),
        click.argument("file"),
        click.argument("path", metavar="MODEL"),
    ):
        command = decorator(command)
    return command


@click.group()
def table() -> None:
    """Learn to predict one column of a table from the others."""


@table.command()
@click.argument("file")
@click.option("--target", metavar="COL", required=True, help="A name, or a position from 0.")
@click.option("--run", metavar="DIR", required=True, help="The folder to save in and resume from.")
@click.option("--task", type=click.Choice(get_args(Task)), help="By default, as the target suits.")
@click.option("--ignore", metavar="COL", multiple=True, help="A column not to learn from.")
@click.option("--valid", metavar="FILE", help="Validation rows. By default, some of FILE's.")
@json_option
@reading_options
@training_options
@recipe_options(TableRecipe)
def train(
    file: str,
    target: str,
    run: str,
    task: Task | None,
    ignore: tuple[str, ...],
    valid: str | None,
    as_json: bool,
    reading: ReadingOptions,
    options: TrainingOptions,
    **settings: Any,
) -> None:
    """Train on a CSV or xlsx file. Run the command again to carry on."""
    training = TableRun(
        file,
        target,
        task=task,
        ignore=ignore,
        validation=valid,
        reading=reading,
        recipe=TableRecipe(**settings),
        folder=run,
        strategy=options.strategy,
        **options.for_model,
    )
    announcement = Announcement(_facts(training), run, options)
    outcome = training.fit(
        callbacks=[announcement, tl.callbacks.ProgressBar(_describe), options.stop],
        **options.for_fit,
    )
    if options.stop.event.is_set() or options.strategy.rank:
        return
    steps, scores = training.trainer.progress.steps, training.scores(outcome)
    if steps == announcement.first_step and not outcome.steps:
        options.say(ALREADY_ENDED)
    goal = training.schema.target
    if as_json:
        facts = {"run": run, "task": goal.task, "target": goal.name, "classes": goal.classes}
        results = {"refitted": outcome.is_done, "steps": steps, "validation": scores}
        print_json({**facts, **results, "notes": training.notes})
    else:
        click.echo(
            f"Trained for {goal.task} in {counted(steps, 'step')}. "
            + (f"Validation: {verdict(scores)}" if scores else "No rows were held out to validate.")
            + (" The model then trained on those rows too." if outcome.is_done else "")
        )


@table.command()
@_model_and_file
def predict(path: str, file: str, reading: ReadingOptions, **placement: Unpack[Placement]) -> None:
    """Print a CSV row for each row of FILE: the prediction, and each class's probability."""
    model = TableModel.load(path, **placement)
    result = model.predict(file, reading=reading)
    if result.probabilities is None:
        write_csv(["prediction"], ([value] for value in result.values.tolist()))
    else:
        rows = zip(result.values.tolist(), result.probabilities, strict=True)
        write_csv(
            ["prediction", *(f"probability_{label}" for label in model.classes)],
            ([label, *(f"{share:.8g}" for share in shares)] for label, shares in rows),
        )


@table.command()
@json_option
@_model_and_file
def score(
    path: str, file: str, as_json: bool, reading: ReadingOptions, **placement: Unpack[Placement]
) -> None:
    """Compare the model's predictions with the target column of FILE."""
    scores = TableModel.load(path, **placement).score(file, reading=reading)
    print_json(scores) if as_json else click.echo(verdict(scores))


def _facts(run: TableRun) -> str:
    """Say how the table was understood."""
    goal = run.schema.target
    lines = [f"Task: {goal.task} of {goal.name!r} ({run.reason}; see --task)"]
    lines += [f"{title}: {listed(names)}" for title, names in run.schema.groups().items() if names]
    trained, held = len(run.data.training), len(run.data.validation or ())
    return "\n".join([*lines, f"Rows: {trained:,} to train on, {held:,} to validate on"])


def _describe(record: Mapping[str, float]) -> str:
    figures = (key for key in record if key not in ("step", "epoch"))
    return f"step {record['step']:6,}  " + "  ".join(
        f"{key.replace('_', ' ')} {record[key]:.4f}" for key in figures
    )
