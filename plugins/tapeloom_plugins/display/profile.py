"""Where the time of a model's pass goes, node by node."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import Profile
from tapeloom.internal import Binder, NodeTime


def time_nodes(binder: Binder, arrays: Sequence[tl.Array], repeats: int) -> Profile:
    """Run a pass `repeats` times, after one to warm up, with a clock round each node."""
    backend, binding = binder.backend, binder.bind(arrays)
    marker = backend.zeros(1, "uint8")
    passes: Sequence[Sequence[tuple[tl.Call | None, Callable[[], object]]]]
    passes = binding.forward_steps, binding.backward_steps
    seconds = {call: np.zeros((1 + repeats, len(passes))) for call in binding.calls}
    with backend.running():
        binding.load(arrays)
        binding.forward()  # This names the node in an error about the inputs.
        for turn, phase in itertools.product(range(1 + repeats), range(len(passes))):
            if phase == 0:
                binding.load(arrays)
            else:
                for seed in binding.seeds.values():
                    seed.fill(1)
            owner = None
            for call, step in passes[phase]:
                start, owner = time.perf_counter(), call or owner  # Merges follow their node.
                step()
                backend.download(marker)  # A device works on its own until it is waited for.
                if owner is not None:
                    seconds[owner][turn, phase] += time.perf_counter() - start
    rows = []
    for call, times in seconds.items():
        node, (forward, backward) = call.site.node, np.median(times[1:], axis=0).tolist()
        reason = backend.why_no_kernel(call.site)
        rows.append(NodeTime(node.name, type(node.layer).__name__, forward, backward, reason))
    rows.sort(key=lambda row: -row.forward - row.backward)
    shapes = {s.name: array.shape for s, array in zip(binder.graph.inputs, arrays, strict=True)}
    return Profile(tuple(rows), shapes, backend.name)
