"""Running a body as a model of its own, for a choice that binding cannot make."""

import functools
from typing import Any

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Node, Passes
from tapeloom_plugins.layers.control.body import Body, float_type


def model_of(body: Body, specs: tuple[tl.Spec, ...], dtype: DTypeLike, backend: str) -> tl.Model:
    """Return a model of a body. The inputs whose values are known are constants in it."""
    sources, known = [], []
    for name, spec in zip(body.inputs, specs, strict=True):
        if spec.value is None:
            sources.append(tl.Input(name, spec.shape, spec.dtype))
        else:
            own: Any = spec.dtype.name if spec.dtype.kind == "f" else None
            known.append(Node(f"{name} > known", tl.layers.Constant(spec.value, own), (), (name,)))
    graph = body.graph()
    graph = attrs.evolve(graph, inputs=tuple(sources), nodes=(*known, *graph.nodes))
    return tl.Model.from_graph(graph, dtype=dtype, backend=backend)


def in_order(results: Any) -> list[tl.Array]:
    """Return a model's outputs as a list, even if there is only one."""
    return list(results.values()) if isinstance(results, dict) else [results]


def nested_passes(body: Body, call: tl.Call, first: int = 0) -> Passes:
    """Return passes that run a body on the call's inputs from position `first`."""
    specs = call.site.inputs[first:]
    model = model_of(body, specs, float_type(specs), call.xp.__name__)
    given = dict(zip(body.inputs, call.inputs[first:], strict=True))
    download, upload = model.backend.download, model.backend.upload
    is_noisy, noise = call.training and body.draws_noise(), 0

    @functools.lru_cache(1)
    def tape_for(noise: int) -> Any:
        return model.tape(training=is_noisy, noise=noise)

    def forward() -> None:
        nonlocal noise
        noise = int(call.random.integers(2**31)) if is_noisy else 0
        run = tape_for(noise).forward if call.site.wanted or is_noisy else model.predict
        results = run({source.name: download(given[source.name]) for source in model.graph.inputs})
        for output, result in zip(call.outputs, in_order(results), strict=True):
            upload(output, result)

    def backward() -> None:
        errors = zip(model.graph.outputs, call.outputs, call.output_gradients, strict=True)
        seeds = {
            name: download(error) for name, output, error in errors if output.dtype.kind == "f"
        }
        gradients = tape_for(noise).backward(seeds).inputs
        for name, gradient in zip(body.inputs, call.input_gradients[first:], strict=True):
            if gradient is not None:
                upload(gradient, gradients[name])

    return forward, backward
