"""A model's loss as a plain function of one vector."""

import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.internal import as_array
from tapeloom_plugins.tasks.estimate.items import need_items
from tapeloom_plugins.tasks.estimate.problem import Problem
from tapeloom_plugins.tasks.estimate.tracing import Quantity
from tapeloom_plugins.tasks.estimate.vectors import labels, unpack


class LossFunction:
    """The sum of a loss over some data, as a function of the trainable parameters, in float64.

    Call it on a vector to get the loss and its gradient, as `scipy.optimize.minimize` wants them
    with `jac=True`. It takes the arguments of `estimate`, and leaves the model as it is. Use one
    from one thread at a time.

    Attributes:
        start: The vector of the model's present values.
        bounds: Each element's (low, high), as (parameters, 2). The function does not enforce them.
        names: Each element's name.
    """

    def __init__(self, model: tl.Model, loss: object, data: object) -> None:
        self._problem = problem = Problem(model, loss, data)
        self.start, self.bounds = problem.start.copy(), np.stack([problem.low, problem.high], 1)
        self.names = labels(problem.shapes)

    @np.errstate(all="ignore")
    def __call__(self, vector: ArrayLike) -> tuple[float, tl.Array]:
        """Return the loss and its gradient. Where the model overflows, they are not finite."""
        losses, gradients = self._problem.loss(self._checked(vector)[None], self._problem.fits)
        return float(losses[0]), gradients[0]

    @np.errstate(all="ignore")
    def hessian(self, vector: ArrayLike) -> tl.Array:
        """Return the second derivatives, (parameters, parameters)."""
        found: tl.Array = self._problem.hessian(self._checked(vector)[None], self._problem.fits)[0]
        return np.mean([found, found.T], 0)  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def hessian_product(self, vector: ArrayLike, direction: ArrayLike) -> tl.Array:
        """Return the Hessian times a direction, for the price of about three gradients."""
        point, way = self._checked(vector)[None], self._checked(direction)[None]
        return self._problem.hessian(point, self._problem.fits, way)[0, 0]  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def jacobian(self, vector: ArrayLike) -> tl.Array:
        """Return the derivatives of each item's loss, or for `"mse"` of each residual.

        The shape is (items, parameters). Rows of different lengths come grouped by length.
        """
        need_items(self._problem.objective, "A Jacobian")
        name: Quantity = "residuals" if self._problem.is_least_squares else "losses"
        point, ways = self._checked(vector)[None], np.eye(len(self.start))
        blocks = self._problem.blocks(name, point, self._problem.fits, ways)
        return np.concatenate([slopes.mT.reshape(-1, len(ways)) for _, slopes in blocks])

    def unpack(self, vector: ArrayLike) -> dict[str, tl.Array]:
        """Return the parameters by name, as `tl.load_weights` takes them."""
        return unpack(self._checked(vector), self._problem.shapes)

    def _checked(self, vector: ArrayLike) -> tl.Array:
        array = as_array("The vector of parameters", vector)
        if array.shape != self.start.shape:
            raise tl.UsageError(
                f"Expected a vector of {len(self.start)} numbers, like `start`, but got shape "
                f"{array.shape}."
            )
        return array.astype(np.float64)
