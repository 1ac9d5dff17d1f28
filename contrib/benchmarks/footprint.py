"""The time to import Tapeloom, and the peak memory of training beside PyTorch's."""

import os
import subprocess
import sys
import time
from pathlib import Path

import workers

_STEPS = """
import rows
from contenders.with_{library} import prepare
row = rows.ROWS["{row}"]
step = prepare(row, None, 1{backend})
for batch in row.batches(1) * {steps}:
    step(batch)
"""
_PEAK = "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
_CONTENDERS = {
    "numba": ("tapeloom", ", 'numba'"),
    "numpy": ("tapeloom", ", 'numpy'"),
    "pytorch": ("pytorch", ""),
}


def run(code: str) -> tuple[float, float]:
    """Return the seconds and the peak MiB of a program. Reading the peak needs Linux."""
    start, command = time.perf_counter(), [sys.executable, "-c", code + _PEAK]
    output = subprocess.check_output(command, cwd=Path(__file__).parent)
    return time.perf_counter() - start, int(output) / 1024


def steps(contender: str, row: str, count: int) -> str:
    """Return a program that takes some training steps."""
    library, backend = _CONTENDERS[contender]
    return _STEPS.format(library=library, backend=backend, row=row, steps=count)


def main() -> None:
    """Print every figure."""
    workers.confine(1)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    imports = "import tapeloom", "import numpy, pluggy, attrs, msgpack, click, tqdm, threadpoolctl"
    turns = [[run(code)[0] for code in imports] for _ in range(15)]
    ours, required = map(min, zip(*turns, strict=True))
    print(f"Import: {ours:.3f} s, {ours / required:.2f}× that of the required libraries")
    for row in ("lstm", "cnn"):
        run(steps("numba", row, 1))  # Fill the cache.
        peaks = {contender: run(steps(contender, row, 10))[1] for contender in _CONTENDERS}
        listed = (
            f"{who} {peak:.0f} MiB ({peak / peaks['pytorch']:.2f}×)" for who, peak in peaks.items()
        )
        print(f"Peak memory, {row}: {', '.join(listed)}")


if __name__ == "__main__":
    main()
