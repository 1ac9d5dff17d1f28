"""`tapeloom table train`, `predict` and `score`."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import attrs
import click

import tapeloom as tl
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import TrainingOptions, recipe_options, training_options
from tapeloom_plugins.tasks.table_files import ReadingOptions, reading_options, write_csv
from tapeloom_plugins.tasks.table_files.cells import counted, shown
from tapeloom_plugins.tasks.tables.model import TableModel
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.tasks.tables.run import TableRun
from tapeloom_plugins.tasks.tables.scores import verdict
from tapeloom_plugins.tasks.tables.target import Task

_KINDS = {"number": "Numbers", "text": "Categories", "date": "Dates"}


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
    announcement = _Announcement(training, options)
    outcome = training.fit(
        callbacks=[announcement, tl.callbacks.ProgressBar(_describe), options.stop],
        **options.for_fit,
    )
    if options.stop.event.is_set() or options.strategy.rank:
        return
    steps, scores = training.trainer.progress.steps, training.scores(outcome)
    if steps == announcement.first_step and not outcome.refit_steps:
        options.say("The run had already reached its end. To train on, give a higher --max-steps.")
    goal = training.schema.target
    if as_json:
        facts: dict[str, Any] = {
            "run": run,
            "task": goal.task,
            "target": goal.name,
            "classes": goal.classes,
        }
        facts["refitted"] = outcome.is_refitted
        print_json(facts | {"steps": steps, "validation": scores, "notes": training.notes})
    else:
        click.echo(
            f"Trained for {goal.task} in {counted(steps, 'step')}. "
            + (f"Validation: {verdict(scores)}" if scores else "No rows were held out to validate.")
            + (" The model then trained on those rows too." if outcome.is_refitted else "")
        )


@table.command()
@_model_and_file
def predict(path: str, file: str, reading: ReadingOptions, **placement: Any) -> None:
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
def score(path: str, file: str, as_json: bool, reading: ReadingOptions, **placement: Any) -> None:
    """Compare the model's predictions with the target column of FILE."""
    scores = TableModel.load(path, **placement).score(file, reading=reading)
    print_json(scores) if as_json else click.echo(verdict(scores))


@attrs.define
class _Announcement(tl.Callback):
    """Say how the table was understood, and where the run starts once it has resumed."""

    run: TableRun
    options: TrainingOptions
    first_step: int = 0

    def on_start(self, trainer: tl.Trainer) -> None:
        run, goal, model = self.run, self.run.schema.target, trainer.model
        self.first_step = steps = trainer.progress.steps
        lines = [f"Task: {goal.task} of {goal.name!r} ({run.reason}; see --task)"]
        groups = {"Classes": list(goal.classes)} | {
            title: [column.name for column in run.schema.columns if column.kind == kind]
            for kind, title in _KINDS.items()
        }
        for title, names in groups.items():
            if names:
                more = f" and {len(names) - 30:,} more" if len(names) > 30 else ""
                lines.append(f"{title}: {', '.join(map(shown, names[:30]))}{more}")
        lines += [
            f"Rows: {len(run.data.training):,} to train on, "
            f"{len(run.data.validation or ()):,} to validate on",
            f"Model: {sum(array.size for array in model.parameters.values()):,} parameters, "
            f"on the {model.backend.name} backend",
            f"Resuming {run.folder} at step {steps:,}" if steps else f"Starting {run.folder}",
        ]
        self.options.say("\n".join(lines))


def _describe(record: Mapping[str, float]) -> str:
    figures = (key for key in record if key not in ("step", "epoch"))
    return f"step {record['step']:6,}  " + "  ".join(
        f"{key.replace('_', ' ')} {record[key]:.4f}" for key in figures
    )
