"""Training from the command line: what `text train` and `demo` both do and say."""

import time
from collections.abc import Mapping

import tapeloom as tl
from tapeloom_plugins.command_line.training import TrainingOptions
from tapeloom_plugins.tasks.shared.announcing import ALREADY_ENDED, Announcement
from tapeloom_plugins.tasks.text.baseline import bigram_bits
from tapeloom_plugins.tasks.text.predictor import Predictor
from tapeloom_plugins.tasks.text.recipe import TextRecipe
from tapeloom_plugins.tasks.text.training import TextRun


def train_aloud(
    text: str, validation: str | None, recipe: TextRecipe, folder: str, options: TrainingOptions
) -> tuple[tl.Model, dict[str, object]] | None:
    """Train while printing progress, and return the best model with its report, or None.

    It returns None after a signal, which asks for a quick exit, and on every rank but the first.
    """
    run = TextRun(text, validation, recipe, folder, strategy=options.strategy, **options.for_model)
    facts = (
        f"Text: {len(run.training):,} characters to train on, {len(run.validation):,} to validate "
        f"on, {len(run.alphabet)} symbols\nCell: {recipe.cell_name}"
    )
    started, announcement = time.monotonic(), Announcement(facts, folder, options)

    def describe(record: Mapping[str, float]) -> str:
        return (
            f"step {record['step']:6,}  {time.monotonic() - started:4.0f} s  bits per character: "
            f"training {record['bits_per_char']:.3f}, "
            f"validation {record['validation_bits_per_char']:.3f}"
        )

    run.fit(
        callbacks=[announcement, tl.callbacks.ProgressBar(describe), options.stop],
        **options.for_fit,
    )
    if options.stop.event.is_set() or options.strategy.rank:
        return None
    if run.trainer.progress.steps == announcement.first_step:
        options.say(ALREADY_ENDED)
    model = run.trainer.best_model()
    return model, {
        "run": folder,
        "steps": run.trainer.progress.steps,
        "backend": model.backend.name,
        "bits_per_char": float(Predictor(model).bits(run.validation)[0]),
        "bigram_bits_per_char": bigram_bits(run.training, run.validation, len(run.alphabet)),
    }


def summarise(report: Mapping[str, object]) -> str:
    """Put the report of `train_aloud` into a sentence."""
    return (
        f"Validation after {report['steps']:,} steps: {report['bits_per_char']:.3f} bits per "
        f"character, against {report['bigram_bits_per_char']:.3f} for a bigram baseline."
    )
