"""What a trainer is given: losses, metrics, optimizers, schedules, callbacks, sources."""
