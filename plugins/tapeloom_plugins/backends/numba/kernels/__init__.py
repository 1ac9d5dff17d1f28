"""Fast stand-ins for layers and optimizers, each tested against the code that it replaces."""
