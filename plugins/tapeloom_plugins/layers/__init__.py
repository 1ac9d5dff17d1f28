"""The parts that models are wired from: layers, activations and initializers."""
