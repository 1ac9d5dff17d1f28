"""The tape: a model's forward and backward passes, for a caller who writes the loop."""

from typing import Any, NoReturn

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._execution.binder import Binder
from tapeloom._execution.binding import Binding
from tapeloom._graph.call import Array
from tapeloom._graph.graph import by_name


@attrs.frozen
class Gradients:
    """Gradients by name, of the trainable `parameters` and the floating-point `inputs`.

    `statistics` holds the values that the pass would leave in batch norm's running statistics.
    """

    parameters: dict[str, Array]
    inputs: dict[str, Array]
    statistics: dict[str, Array] = attrs.Factory(dict)


class Tape:
    """A model's forward and backward passes, for a caller with a loss of their own."""

    def __init__(self, binder: Binder, seed: int, noise: int = 0) -> None:
        self._binder, self._seed, self._noise, self._passes = binder, seed, noise, 0
        self._pending: tuple[Binding, list[object]] | None = None

    def forward(self, inputs: object) -> Any:
        """Return the outputs, and keep what `backward` needs."""
        binder, self._pending = self._binder, None
        arrays = binder.graph.arrange(inputs)
        binding = binder.bind(arrays)
        binder.reseed(self._seed, self._passes, self._noise)
        self._passes += 1
        binding.load(arrays)
        binding.run()
        self._pending = binding, arrays
        return binder.results(binding)

    def backward(self, output_gradients: object) -> Gradients:
        """Return the gradients, given one for each output. Each `forward` allows one call."""
        if self._pending is None:
            raise UsageError("Tape.backward uses up a forward pass. Call forward first.")
        binder, (binding, arrays) = self._binder, self._pending
        names = list(binder.graph.outputs)
        floats = [at for at, output in enumerate(binding.outputs) if output.dtype.kind == "f"]
        given = by_name("output gradient", output_gradients, [names[at] for at in floats])
        seeds = dict(zip(floats, given, strict=True))
        for at, seed in seeds.items():
            if seed.shape != binding.outputs[at].shape:
                raise UsageError(
                    f"The gradient of {names[at]!r} must have shape {binding.outputs[at].shape}, "
                    f"but has {seed.shape}."
                )
        self._pending = None
        with binder.backend.running():
            for at, buffer in binding.seeds.items():
                binder.backend.upload(buffer, seeds[at])
            binding.backward()
        inputs = {
            name: binder.backend.download(binding.input_gradients[name]).copy()
            if name in binding.input_gradients
            else np.zeros(spec.shape, spec.dtype)
            for name, spec in binder.specs(arrays).items()
            if spec is not None and name in binder.mode.sources
        }
        return Gradients(
            binder.buffers.gradients.copied(), inputs, binder.buffers.statistics.copied()
        )

    def __reduce__(self) -> NoReturn:
        raise UsageError("A tape cannot be copied or pickled. Copy its model, and call tape again.")
