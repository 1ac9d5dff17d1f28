"""`tapeloom demo`: the main job from end to end, on text that comes with Python."""

import re
import shlex

import attrs
import click

import tapeloom as tl
from tapeloom_plugins.command_line.training import TrainingOptions, training_options
from tapeloom_plugins.tasks.text.model import TextModel
from tapeloom_plugins.tasks.text.narration import summarise, train_aloud
from tapeloom_plugins.tasks.text.recipe import TextRecipe

_SECONDS = 45.0  # With start-up, compilation and the sample, about a minute.
_RULE_OR_TABLE = re.compile(r"^ *([-=*~^]{3,}|\+[-=].*|\|.*\|)\n", re.MULTILINE)


def python_manual() -> str:
    """Return the topics of Python's `help()`, without tables and with each paragraph once.

    Topics quote one another, and validation text must not also be trained on.
    """
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise tl.FileError(
            "This Python came without pydoc_data, which holds the demo's text. "
            "Try `tapeloom text train FILE --run DIR` on a text of your own."
        ) from None
    manual = _RULE_OR_TABLE.sub("", "\n\n".join(topics[name] for name in sorted(topics)))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in manual.split("\n\n")))


@click.command()
@click.option("--run", metavar="DIR", default="runs/demo", help="The folder to save in.")
@training_options
def demo(run: str, options: TrainingOptions) -> None:
    """Train a character model on Python's manual, for about a minute."""
    recipe = TextRecipe()
    if (options.max_steps, options.max_epochs, options.max_seconds) == (None, None, None):
        options = attrs.evolve(options, max_steps=recipe.decay_steps, max_seconds=_SECONDS)
    options.say("Learning Python's manual. Press Ctrl-C at any time, and run again to carry on.")
    if result := train_aloud(python_manual(), None, recipe, run, options):
        model, report = result
        sample = TextModel(model).sample(400, prompt="The ", temperature=0.6, seed=options.seed)
        click.echo(f"{summarise(report)}\n\nA sample:\n\nThe {sample}\n")
        options.say(f'For more: tapeloom text sample {shlex.quote(run)} --prompt "A class "')
