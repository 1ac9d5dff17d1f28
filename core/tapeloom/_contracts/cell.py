"""The contract for recurrent cells, and for the driver that runs one over a sequence."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs

from tapeloom._base.errors import MissingMethodError, UsageError
from tapeloom._base.settings import NonNegative, Positive
from tapeloom._graph.call import Array, Call, Passes, Scratch, Shape, Site, Spec
from tapeloom._graph.inheriting import disinherit, not_callable
from tapeloom._graph.layer import Layer
from tapeloom._graph.tensors import Operand, Parameter, Shared, Tensor
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.registry import registry


@attrs.define(eq=False, init=False)
class Step:
    """One time step of one direction. Arrays are stacks of (batch, units) blocks.

    Attributes:
        xp: The array module.
        input: The step's input, (batch, features).
        gates: x·W_ihᵀ + b_ih, plus h·W_hhᵀ + b_hh if the cell is `additive`. Whatever `step`
            leaves here is there again for `step_backward`.
        recurrent: h·W_hhᵀ + b_hh if the cell is not `additive`, kept likewise.
        previous: The state before the step, read-only. Block 0 is h.
        next: The state after it, for `step` to fill. Block 0 is the output.
        saved: `saved_blocks` more blocks for `step` to leave to `step_backward`.
        parameters: This direction's parameters by role.
        next_gradient: The gradient of `next`. `step_backward` may overwrite it.
        gates_gradient: For `step_backward` to fill: the gradient of `gates` as `step` got it.
        recurrent_gradient: Likewise for `recurrent`, if the cell is not `additive`.
        previous_gradient: Zeros, to which `step_backward` adds any direct use of `previous`.
        input_gradient: Likewise for `input`; None if nothing needs it.
        parameter_gradients: Sums over time, to which it adds any direct use of `parameters`.
    """

    xp: Any
    input: Array
    gates: Array
    recurrent: Array
    previous: Array
    next: Array
    saved: Array
    parameters: dict[str, Array]
    next_gradient: Array
    gates_gradient: Array
    recurrent_gradient: Array
    previous_gradient: Array
    input_gradient: Array | None
    parameter_gradients: dict[str, Array]


class CellInputs(NamedTuple):
    """Whatever there is one of for each input of a cell's node, such as a spec or array, by role.

    An omitted input is None, and an omitted initial state is empty.
    """

    x: Any
    lengths: Any
    initial_state: tuple[Any, ...]
    resets: Any


class Driver(Extension):
    """Runs any cell over a sequence, forward and backward."""

    _kind = "drivers"

    options: ClassVar[tuple[str, ...]] = ()
    """Which of a cell's `"resets"` and `"adaptive_depth"` it obeys. The others are refused."""

    def scratch(self, cell: "Cell", site: Site) -> dict[str, Scratch]:
        """Ask for working memory, as `Layer.scratch` does."""
        raise NotImplementedError

    def prepare(self, cell: "Cell", call: Call) -> Passes:
        """Return the two passes, as `Layer.prepare` does."""
        raise NotImplementedError


@attrs.frozen
class Cell(Layer):
    """A recurrent layer, (batch, time, features) → (batch, time, units), given by its step.

    Attributes:
        units: The size of each block of state.
        bias: Whether there are biases.
        return_sequences: Give every step's output, or else only the last.
        return_state: Also give each block of the final state, (batch, units).
        bidirectional: Run both ways and join the results along the last axis.
        reverse: Run from the end to the start.
        noise: The deviation of Gaussian noise that is added to the gates in training.
        vanishing_threshold: Stop going back in time once no element of the state's gradient
            is this large and no earlier output has a gradient.
        adaptive_depth: Start from `vanishing_threshold`, and let training move it so that the
            backward pass covers about three quarters of a window.
    """

    gates: ClassVar[int] = 1
    """Blocks of `units` rows in `weight_ih`. At 0 there is none."""
    states: ClassVar[tuple[str, ...]] = ("hidden",)
    """The names of the blocks of state."""
    saved_blocks: ClassVar[int] = 0
    """Blocks in `Step.saved`, for a cell with a `step_backward` of its own."""
    driver: ClassVar[str] = "bptt"
    """The registered `Driver` that runs it."""
    backward_reads = ("inputs",)
    padding_inputs = (1,)
    stochastic = True

    units: Positive[int]
    bias: bool = attrs.field(default=True, kw_only=True)
    return_sequences: bool = attrs.field(default=True, kw_only=True)
    return_state: bool = attrs.field(default=False, kw_only=True)
    bidirectional: bool = attrs.field(default=False, kw_only=True)
    reverse: bool = attrs.field(default=False, kw_only=True)
    noise: NonNegative[float] = attrs.field(default=0.0, kw_only=True)
    vanishing_threshold: NonNegative[float] = attrs.field(default=0.0, kw_only=True)
    adaptive_depth: bool = attrs.field(default=False, kw_only=True)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Cell, "step", ("step_backward",))

    @property
    def recurrent_gates(self) -> int:
        """How many gates, from the first, get h·W_hhᵀ from the driver. At 0 there is no W_hh."""
        return self.gates

    @property
    def additive(self) -> bool:
        """Whether the recurrent product is simply added to the gates."""
        return True

    @property
    def directions(self) -> dict[str, bool]:
        """For each direction, the suffix of its parameters and whether it runs backward."""
        return {"": False, "_reverse": True} if self.bidirectional else {"": self.reverse}

    def step(self, step: Step) -> None:
        """Fill `step.next`."""
        raise MissingMethodError(f"{type(self).__name__} must define step(self, step).")

    def step_backward(self, step: Step) -> None:
        """Fill `step.gates_gradient`, and add to `step.previous_gradient`.

        Leave it out, and it is derived from `step`.
        """
        raise not_callable(self, "step_backward", "step")

    def step_parameters(self, features: int) -> dict[str, Parameter]:
        """Declare one direction's parameters: by default PyTorch's, uniform in ±1/√units."""
        bound = self.units**-0.5
        uniform = registry.find("initializers", "tapeloom:Uniform")(-bound, bound)
        return {
            role: Parameter(shape, uniform)
            for role, shape in self.gate_shapes(features).items()
            if self.bias or role.startswith("weight")
        }

    def gate_shapes(self, features: int) -> dict[str, Shape]:
        """Return the roles that a driver computes the gates from, and the shape of each.

        One that the cell does not declare counts as 0. Any other role is only the step's.
        """
        rows = self.gates * self.units
        shapes = {"weight_ih": (rows, features), "weight_hh": (rows, self.units)}
        return {
            role: shape
            for role, shape in {**shapes, "bias_ih": (rows,), "bias_hh": (rows,)}.items()
            if (self.gates if role.endswith("_ih") else self.recurrent_gates)
        }

    def __call__(  # type: ignore[override]
        self,
        x: Operand,
        *,
        lengths: Operand | None = None,
        initial_state: Operand | Sequence[Operand] = (),
        resets: Operand | None = None,
        name: str | None = None,
        parameters: Mapping[str, Operand | Shared] | None = None,
    ) -> Tensor:
        """Add a node. Past a row's entry in `lengths`, its input is ignored and its output is 0.

        `resets` are (batch, time) flags. At each, a new sequence begins: from `initial_state`,
        or else from zeros.
        """
        state = list(initial_state) if isinstance(initial_state, Sequence) else [initial_state]
        optional = [lengths, *state] if lengths is not None or state else []
        if resets is not None:
            if state and len(state) != len(self.states):
                raise UsageError(
                    f"{type(self).__name__} expects an initial state for each of {self.states}, "
                    f"but got {len(state)}."
                )
            optional = [lengths, *state, *[None] * (len(self.states) - len(state)), resets]
        return super().__call__(x, *optional, name=name, parameters=parameters)

    def by_role(self, inputs: Sequence[Any]) -> CellInputs:
        """Name a node's inputs, which are in order: x, lengths, each block of state, resets."""
        padded: list[Any] = [*inputs, *[None] * (len(self.states) + 3 - len(inputs))]
        x, lengths, *state, resets = padded
        given = any(block is not None for block in state)
        return CellInputs(x, lengths, tuple(state) if given else (), resets)

    def check(self) -> None:
        """Refuse two directions together with a reversed one, and a threshold that cannot adapt."""
        if self.adaptive_depth and not self.vanishing_threshold:
            raise UsageError(
                f"{type(self).__name__} needs a vanishing_threshold for adaptive_depth to start "
                "from, such as 1e-6."
            )
        if self.bidirectional and self.reverse:
            raise UsageError(f"{type(self).__name__} takes bidirectional or reverse, not both.")

    def output(self, x: Spec, lengths: Spec | None = None, *others: Spec) -> tuple[Spec, ...]:
        """Check the sequence, lengths, initial state and resets."""
        _, _, state, resets = self.by_role((x, lengths, *others))
        if x.ndim != 3 or x.dtype.kind != "f" or not x.shape[1]:
            raise UsageError(
                f"expects floats of shape (batch, time, features), but got {x.dtype} of shape "
                f"{x.shape}. Pass token ids through an Embedding first."
            )
        batch, time, _ = x.shape
        last = x.with_shape(batch, self.units * len(self.directions))
        if lengths is not None and (lengths.shape != (batch,) or lengths.dtype.kind not in "iu"):
            raise UsageError(f"expects integer lengths of shape {(batch,)}, but got {lengths}.")
        if state and list(state) != [last] * len(self.states):
            raise UsageError(
                f"expects an initial state of shape {last.shape} for each of {self.states}, "
                f"but got {[spec.shape for spec in state if spec]}."
            )
        if resets is not None:
            self._check_resets(resets, (batch, time))
        if self.adaptive_depth:
            self._require("adaptive_depth")
        first = x.with_shape(batch, time, last.shape[1]) if self.return_sequences else last
        return (first, *[last] * (len(self.states) * self.return_state))

    def _check_resets(self, resets: Spec, shape: Shape) -> None:
        if resets.shape != shape or resets.dtype.kind not in "biu":
            raise UsageError(
                f"expects resets as boolean or integer flags of shape {shape}, but got "
                f"{resets.dtype} of shape {resets.shape}. Give their Input dtype='bool', and pass "
                "any initial state as one tensor for each block."
            )
        self._require("resets")

    def _require(self, option: str) -> None:
        driver: type[Driver] = registry.find("drivers", self.driver)
        if option not in driver.options or type(self).prepare is not Cell.prepare:
            raise UsageError(
                f"runs its own loop over time, which does not take {option}. Leave that out, or "
                "run the cell on a Driver that lists it in its options."
            )

    def parameters(self, x: Spec, *others: Spec | None) -> dict[str, Parameter]:
        """Declare `step_parameters` for each direction, and the threshold if that adapts."""
        named, shapes = {}, self.gate_shapes(x.shape[2]) if self.driver == Cell.driver else {}
        for suffix in self.directions:
            for role, parameter in self.step_parameters(x.shape[2]).items():
                if parameter.shape != shapes.get(role, parameter.shape):
                    raise UsageError(
                        f"computes its gates from a {role} of shape {shapes[role]}, but "
                        f"step_parameters declares {parameter.shape}. Give it that shape, or "
                        "another name if only the step uses it."
                    )
                named[role + suffix] = parameter
            if self.adaptive_depth:
                threshold = Parameter((1,), self.vanishing_threshold, statistic=True)
                named["vanishing_threshold" + suffix] = threshold
        return named

    def state(self, x: Spec, lengths: Spec | None = None, *others: Spec) -> dict[str, Shape]:
        """Carry every block, unless the graph supplies the start and not just what resets go to."""
        if any(self.directions.values()):
            raise UsageError(
                "runs backward in time, so it cannot carry state. Give it whole sequences."
            )
        _, _, initial, resets = self.by_role((x, lengths, *others))
        return (
            {}
            if initial and resets is None
            else dict.fromkeys(self.states, (x.shape[0], self.units))
        )

    def mixed_axes(self, position: int, *inputs: Any) -> tuple[int, ...]:
        """Keep only the rows apart."""
        return tuple(range(1, inputs[position].ndim))

    def scratch(self, site: Site) -> dict[str, Scratch]:
        """Ask for the driver's memory."""
        driver: Driver = registry.find("drivers", self.driver)()
        return driver.scratch(self, site)

    def prepare(self, call: Call) -> Passes:
        """Hand the call to the driver."""
        driver: Driver = registry.find("drivers", self.driver)()
        return driver.prepare(self, call)
