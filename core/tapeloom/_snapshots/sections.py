"""The snapshot: a model, stream or trainer as plain data and arrays.

It is all that a serializer sees. The page on the .tape format describes each section in full.
"""

from typing import Any, TypeAlias, TypedDict

from tapeloom._graph.call import Array

SNAPSHOT_VERSION = 1

Arrays: TypeAlias = dict[str, Array]

FOR_USE = ("final", "best", "average", "latest")
"""The labels of kept weights. The first of them that a run has gives the weights for use."""


class Snapshot(TypedDict, total=False):
    """A dict of sections. A model has the first six, and a file of bare weights fewer.

    Attributes:
        version: The version of this layout.
        graph: The inputs, parameters, nodes and outputs.
        dtype: `"float32"` or `"float64"`.
        seed: The seed behind all randomness.
        parameters: The live weights by name.
        metadata: `Model.metadata`.
        precision: `"mixed"`, if the model asks for that.
        tapes: How many tapes have drawn noise, if any have.
        trainer: A trainer's settings, counters and history.
        optimizer: The optimizer's state, by slot and then by parameter.
        accumulated: The gradients of steps that have not led to an update yet.
        kept: Sets of weights beside the live ones, by label.
        carried: A trainer's recurrent state between batches.
        stream: A stream's recurrent state, or that of a trainer's stream.
        run: In a run folder, this checkpoint's number and which checkpoint is the best.
        problems: In an outline, the reasons why the file cannot be loaded as it is.
    """

    version: int
    graph: dict[str, Any]
    dtype: str
    seed: int
    parameters: Arrays
    metadata: dict[str, Any]
    precision: str
    tapes: int
    trainer: dict[str, Any]
    optimizer: dict[str, Arrays]
    accumulated: Arrays
    kept: dict[str, Arrays]
    carried: Arrays
    stream: Arrays
    run: dict[str, Any]
    problems: list[str]
