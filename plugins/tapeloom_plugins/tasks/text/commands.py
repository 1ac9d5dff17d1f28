"""`tapeloom text train`, `score` and `sample`."""

from collections.abc import Callable
from typing import Any, Unpack

import attrs
import click

import tapeloom as tl
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import TrainingOptions, recipe_options, training_options
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.text.model import TextModel
from tapeloom_plugins.tasks.text.narration import summarise, train_aloud
from tapeloom_plugins.tasks.text.predictor import Predictor
from tapeloom_plugins.tasks.text.reading import read_text, read_texts
from tapeloom_plugins.tasks.text.recipe import TextRecipe

_encoding_option = click.option("--encoding", help="For files that are not UTF-8, -16 or -32.")
_class_option = click.option("--class", "class_name", help="A class of a multi-class model.")


def _model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--threads", type=click.IntRange(1), help="By default, every usable core."),
        click.option("--backend", help="numpy, numba or cupy. By default, the fastest CPU one."),
    ):
        command = option(command)
    return click.argument("path", metavar="MODEL")(command)


@click.group()
def text() -> None:
    """Train a character model, score text with it, or sample from it."""


@text.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--run", metavar="DIR", required=True, help="The folder to save in and resume from.")
@click.option("--valid", metavar="FILE", help="Validation text. By default, the end of the text.")
@_encoding_option
@json_option
@training_options
@recipe_options(TextRecipe)
def train(
    files: tuple[str, ...],
    run: str,
    valid: str | None,
    encoding: str | None,
    as_json: bool,
    options: TrainingOptions,
    **settings: Any,
) -> None:
    """Train a model on the files. Run the command again to carry on."""
    recipe, training = TextRecipe(**settings), read_texts(files, encoding)
    validation = None if valid is None else read_text(valid, encoding)
    if result := train_aloud(training, validation, recipe, run, options):
        print_json(result[1]) if as_json else click.echo(summarise(result[1]))


@text.command()
@_model_options
@click.argument("file")
@click.option("--skip", type=click.IntRange(0), default=0, help="First predictions to leave out.")
@_class_option
@_encoding_option
@json_option
def score(
    path: str,
    file: str,
    skip: int,
    class_name: str | None,
    encoding: str | None,
    as_json: bool,
    **placement: Unpack[Placement],
) -> None:
    """Print the model's bits per character on FILE, or on standard input for -."""
    model = tl.load(path, **placement)
    content = read_text(file, encoding, keep_bytes=Predictor(model).alphabet.per_byte)
    result = TextModel(model).score(content, skip=skip, class_name=class_name)
    if as_json:
        print_json(attrs.asdict(result))
        return
    click.echo(
        f"{result.bits_per_char:.4f} bits per character over {result.characters:,} characters"
        + (f", as {result.class_name}" if result.class_name else "")
        + (f" ({result.unseen:,} outside the alphabet)" if result.unseen else "")
    )
    if class_name is None:
        for name, bits in sorted(result.classes.items(), key=lambda item: item[1]):
            click.echo(f"{bits:8.4f}  {name}")


@text.command()
@_model_options
@click.option("--length", type=click.IntRange(0), default=500, help="Characters to write.")
@click.option("--prompt", default="", help="Text to carry on from.")
@click.option("--temperature", type=float, default=0.8, help="0 takes the likeliest character.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Another gives another sample.")
@_class_option
def sample(path: str, backend: str | None, threads: int | None, **settings: Any) -> None:
    """Print the prompt and text that the model writes after it."""
    model = TextModel.load(path, backend=backend, threads=threads)
    click.echo(settings["prompt"] + model.sample(**settings))
