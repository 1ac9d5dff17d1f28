"""Running a layer on a tensor with no elements, which few layers are written for."""

import contextlib
import functools
from collections.abc import Iterator

from tapeloom._base.errors import TapeloomError, UsageError
from tapeloom._graph.call import Call, Passes, Site


def prepare(call: Call) -> Passes:
    """Return the passes of a call's layer, allowing for empty inputs.

    If the outputs are empty too, there is nothing to compute. Otherwise the layer runs, and if it
    fails, the error says that the input is empty.
    """
    site = call.site
    if all(spec is None or spec.is_free or spec.size for spec in site.inputs):
        return site.node.layer.prepare(call)
    if not (any(spec.size for spec in site.outputs) or call.next_state or call.updates):
        return lambda: None, functools.partial(_zero_gradients, call)
    subject = f"{site.node} "
    with _blaming_emptiness(site, subject):
        forward, backward = site.node.layer.prepare(call)
    # Whoever runs a forward pass names the node in its errors.
    return _blaming_emptiness(site, "")(forward), _blaming_emptiness(site, subject)(backward)


def _zero_gradients(call: Call) -> None:
    for gradient in (*call.input_gradients, *call.parameter_gradients.values()):
        if gradient is not None:
            gradient.fill(0)


@contextlib.contextmanager
def _blaming_emptiness(site: Site, subject: str) -> Iterator[None]:
    try:
        yield
    except TapeloomError:
        raise
    except (ValueError, IndexError, ArithmeticError) as error:
        shape = next(spec.shape for spec in site.inputs if spec is not None and not spec.size)
        raise UsageError(
            f"{subject}cannot take an empty input, of shape {shape}. "
            "Check the slice or the size that leaves it no elements."
        ) from error
