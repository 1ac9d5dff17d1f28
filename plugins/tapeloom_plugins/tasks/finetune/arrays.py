"""Reading fine-tuning data from an `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, suggest

_TARGET_PREFIX = "target."
_MNN_TARGET_SUFFIX = "_Compare"


def read_arrays(path: Path) -> dict[str, tl.Array]:
    """Return the arrays of an `.npz` file by name."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not an archive of named arrays")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise tl.FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise tl.FileError(f"Cannot read {path}: {error}. Write it with numpy.savez.") from error


def as_batch(arrays: dict[str, tl.Array], graph: Graph, path: Path) -> tl.Batch:
    """Sort arrays into the graph's inputs, the targets, and any weights and mask."""
    left, names = dict(arrays), [source.name for source in graph.inputs]
    inputs = {name: left.pop(name) for name in names if name in left}
    named = {
        name.removeprefix(_TARGET_PREFIX).removesuffix(_MNN_TARGET_SUFFIX): left.pop(name)
        for name in list(left)
        if name.startswith(_TARGET_PREFIX) or name.endswith(_MNN_TARGET_SUFFIX)
    }
    if named and "target" in left:
        raise tl.UsageError(f"{path} has both 'target' and targets by output. Keep one kind.")
    target = left.pop("target", None)
    weights, mask = left.pop("weights", None), left.pop("mask", None)
    problems = [f"It has no array for the input {name!r}." for name in names if name not in inputs]
    # An array that is named like a parameter gives it its first value.
    unused = [name for name in left if name not in {p.name for p in graph.parameters}]
    known = [*names, "target", "weights", "mask"]
    if unused:
        problems.append(f"Nothing reads its array {' or '.join(map(repr, unused))}.")
        problems += dict.fromkeys(suggest(name, known) for name in unused)
    if problems:
        raise tl.UsageError(f"{path} does not fit the model. {' '.join(problems)}")
    return tl.Batch(inputs, named or target, weights, mask)
