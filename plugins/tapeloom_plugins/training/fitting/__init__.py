"""The loop behind `Trainer.fit`, and taking up a run again: after a save, a change or Ctrl-C."""
