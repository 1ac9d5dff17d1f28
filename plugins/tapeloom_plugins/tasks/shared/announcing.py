"""What a training command says before its first step."""

import attrs

import tapeloom as tl
from tapeloom_plugins.command_line.training import TrainingOptions

ALREADY_ENDED = "The run had already reached its end. To train on, give a higher --max-steps."


@attrs.define
class Announcement(tl.Callback):
    """Say the task's `facts`, and where the run starts, which is known only once it has resumed."""

    facts: str
    folder: str
    options: TrainingOptions
    first_step: int = 0

    def on_start(self, trainer: tl.Trainer) -> None:
        model, steps = trainer.model, trainer.progress.steps
        self.first_step = steps
        self.options.say(
            f"{self.facts}\nModel: {sum(array.size for array in model.parameters.values()):,} "
            f"parameters, on the {model.backend.name} backend\n"
            + (f"Resuming {self.folder} at step {steps:,}" if steps else f"Starting {self.folder}")
        )
