"""`tapeloom finetune`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

import tapeloom as tl
from tapeloom.extend import read_snapshot
from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import TrainingOptions, training_options
from tapeloom_plugins.formats.runs.outputs import check_output
from tapeloom_plugins.tasks.finetune import edits, task
from tapeloom_plugins.tasks.finetune.arrays import as_batch, read_arrays
from tapeloom_plugins.tasks.finetune.mnn_config import Settings, read_config
from tapeloom_plugins.tasks.finetune.preparing import prepare_finetuning

_PATH = NamedPath(path_type=Path)
_Command = TypeVar("_Command", bound=Callable[..., None])
_Value = TypeVar("_Value")


def _many(flag: str, metavar: str, text: str) -> Callable[[_Command], _Command]:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{text} May be repeated.")


@click.command()
@click.argument("source", metavar="MODEL", type=_PATH)
@click.option("--data", type=_PATH, help="An .npz with an array for each input, and `target`.")
@click.option("--valid", type=_PATH, help="Held-out data of the same form, for the figures.")
@click.option("--out", type=_PATH, required=True, help="The result: .onnx, .tape and so on.")
@click.option("--run", type=_PATH, help="A folder for checkpoints. Rerun the command to resume.")
@_many("--loss", "[OUTPUT=]NAME", "A loss, by default on the first output.")
@click.option("--loss-node", metavar="NODE", help="Use a node of the graph as the loss.")
@click.option("--config", type=_PATH, help="MNN's JSON configuration.")
@click.option("--optimizer", metavar="NAME", help="By default adam, or that of --config.")
@click.option("--lr", type=click.FloatRange(0), help="The learning rate.")
@_many("--rate", "GROUP=LR", "Another rate, for a pattern or a group of --config.")
@_many("--freeze", "PATTERN", "Leave these parameters or nodes as they are.")
@_many("--train-only", "PATTERN", "Freeze all but these.")
@_many("--stop-gradient", "NODE", "Pass no gradient through this node.")
@_many("--metric", "NAME", "A figure to report.")
@_many("--shape", "INPUT=1,3,64,64", "Give an input another shape.")
@_many("--as-parameter", "INPUT", "Train an input, from its array in --data or from zero.")
@click.option(
    "--head", type=click.IntRange(1), help="Replace the head by one with this many units."
)
@click.option("--features", metavar="NODE", help="What the new head reads, if not the old input.")
@click.option("--batch-size", type=click.IntRange(1), default=32, help="Rows in a step.")
@click.option("--no-anchor", is_flag=True, help="Let even a few rows move the outputs freely.")
@click.option("--into", type=_PATH, help="Write the weights into a copy of this ONNX file.")
@click.option("--export", is_flag=True, help="Write a new ONNX graph, not a copy of MODEL's.")
@click.option("--gradients-only", is_flag=True, help="Write the loss and gradients to an .npz.")
@click.option("--prepare-only", is_flag=True, help="Write a .tape to train elsewhere.")
@json_option
@training_options
def finetune(
    source: Path,
    data: Path | None,
    valid: Path | None,
    out: Path,
    run: Path | None,
    batch_size: int,
    no_anchor: bool,
    into: Path | None,
    export: bool,
    gradients_only: bool,
    prepare_only: bool,
    as_json: bool,
    options: TrainingOptions,
    **settings: Any,
) -> None:
    """Train a model further on new data.

    With an ONNX MODEL and an ONNX --out, the result is a copy of MODEL with new weights.
    Without a limit, the run has 10 epochs.
    """
    reads = source, data, valid, into, settings["config"]
    options.strategy.lead(lambda: check_output(out, run, reads=reads))
    if (export and into) or (gradients_only and prepare_only):
        clash = "--export or --into" if export and into else "--gradients-only or --prepare-only"
        raise tl.UsageError(f"Give {clash}, not both.")
    if options.save_every and run is None:
        raise tl.UsageError("--save-every needs a folder to save in. Give --run too.")
    if settings["config"] and not prepare_only and "Train" not in read_config(settings["config"]):
        options.say("The configuration has no key Train, so it asks for gradients only.")
        gradients_only = True
    arrays = read_arrays(data) if data else {}
    trainer = _trainer(source, arrays, settings, options)
    if not trainer.progress.steps:
        for name in arrays.keys() & trainer.model.parameters.keys():
            trainer.model.parameters[name] = arrays[name]
    trained = [name for group in trainer.groups.values() for name in group.parameters]
    size = sum(trainer.model.parameters[name].size for name in trained)
    options.say(f"{len(trained)} parameters with {size:,} weights can learn.")

    report: dict[str, object] = {"out": out, "parameters": trained}
    if prepare_only:
        if out.suffix != ".tape":
            raise tl.UsageError(f"--prepare-only writes a .tape file, but --out is {out}.")
        tl.save(trainer, out)
        text = f"Train it with: tapeloom finetune {out} --data FILE.npz --out TRAINED.tape"
    elif data is None:
        raise tl.UsageError("Give --data: an .npz with an array for each input, and `target`.")
    elif gradients_only:
        batch = as_batch(arrays, trainer.model.graph, data)
        report["loss"] = task.write_gradients(trainer, batch, out)
        text = f"loss {report['loss']:.6g}"
    else:
        if not (export or into) and task.is_onnx(source) and task.is_onnx(out):
            into = source
        graph = trainer.model.graph
        result = task.finetune(
            trainer,
            as_batch(arrays, graph, data),
            out=out,
            into=into,
            anchor=not no_anchor,
            validation=valid and as_batch(read_arrays(valid), graph, valid),
            batch_size=batch_size,
            checkpoints=run,
            callbacks=[options.stop, tl.callbacks.ProgressBar()],
            **options.for_fit,
        )
        if result.cancelled:
            advice = "Run the same command again to carry on" if run else "With --run it can resume"
            raise click.ClickException(f"Training was stopped, so {out} was not written. {advice}.")
        report |= {"steps": trainer.progress.steps, "before": result.before, "after": result.after}
        report |= {"validated": result.validated, "anchored": result.anchored}
        if result.anchored:
            options.say(
                "The rows are few, so the outputs were kept near the original's. "
                "--no-anchor lets the model learn more, and forget more."
            )
        text = str(result)
    options.say(f"Wrote {out}.")
    if options.strategy.rank == 0 and as_json:
        print_json(report)
    elif options.strategy.rank == 0:
        click.echo(text)


def _trainer(
    source: Path, arrays: dict[str, tl.Array], settings: Settings, options: TrainingOptions
) -> tl.Trainer:
    if not any(settings[name] for name in ("loss", "loss_node", "config")):
        changes = [name for name, value in settings.items() if value not in (None, ())]
        if set(changes) - {"lr"} or task.is_onnx(source) or "trainer" not in read_snapshot(source):
            raise tl.UsageError(
                "Give --loss (such as cross_entropy or mse), --loss-node or --config. "
                "Only a prepared .tape, with no setting changed but --lr, needs none."
            )
        trainer = tl.load_trainer(source, strategy=options.strategy, **options.for_load)
        trainer.model.seed = options.seed or trainer.model.seed
        if changes:
            trainer.groups["default"].lr = settings["lr"]
        return trainer
    model = tl.load(source, **options.for_load)
    model.seed = options.seed
    model = _edited(model, arrays, settings)
    first = next(iter(model.graph.outputs))
    losses = {
        name or first: loss for name, _, loss in (s.rpartition("=") for s in settings["loss"])
    }
    if len(losses) < len(settings["loss"]):
        raise tl.UsageError("An output takes one --loss. Name the others, as OUTPUT=NAME.")
    if settings["loss_node"]:
        losses[settings["loss_node"]] = "value"
    elif len(model.graph.outputs) > 1 and list(losses) == [first]:
        options.say(
            f"The loss is on the output {first!r}. For another, or a node, give --loss OUTPUT=NAME."
        )
    return prepare_finetuning(
        model,
        losses or None,
        settings["optimizer"],
        plan=tl.Plan(
            **{name: settings[name] for name in ("freeze", "train_only", "stop_gradient")}
        ),
        config=settings["config"],
        lr=settings["lr"],
        rates=_assignments("--rate", settings["rate"], float, "'head.*=0.01'"),
        strategy=options.strategy,
        **({"metrics": settings["metric"]} if settings["metric"] else {}),
    )


def _edited(model: tl.Model, arrays: dict[str, tl.Array], settings: Settings) -> tl.Model:
    if shapes := _assignments("--shape", settings["shape"], _axes, "input=1,3,64,64"):
        model = edits.set_input_shapes(model, shapes)
    if names := settings["as_parameter"]:
        model = edits.inputs_to_parameters(model, {name: arrays.get(name) for name in names})
    if settings["head"]:
        model = edits.replace_head(model, settings["head"], features=settings["features"])
    elif settings["features"]:
        raise tl.UsageError("--features says what a new head reads. Give --head too.")
    return model


def _axes(text: str) -> list[int | str]:
    return [axis if axis.isidentifier() else int(axis) for axis in text.split(",")]


def _assignments(
    flag: str, entries: Sequence[str], parse: Callable[[str], _Value], example: str
) -> dict[str, _Value]:
    parsed = {}
    for entry in entries:
        try:
            name, value = entry.rsplit("=", 1)
            parsed[name] = parse(value)
        except ValueError:
            raise tl.UsageError(f"{flag} must look like {example}, but got {entry!r}.") from None
    return parsed
