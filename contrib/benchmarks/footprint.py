"""Start-up time and peak memory of new processes, beside PyTorch."""

import os
import subprocess
import sys
import tempfile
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


def run(code: str, repeats: int = 1, **environment: str) -> tuple[float, float]:
    """Return the best seconds and the peak MiB of a program. Reading the peak needs Linux."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        command = [sys.executable, "-c", code + _PEAK]
        output = subprocess.check_output(
            command, cwd=Path(__file__).parent, env=os.environ | environment
        )
        times.append(time.perf_counter() - start)
    return min(times), int(output) / 1024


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
    with tempfile.TemporaryDirectory() as cache:
        cold = run(steps("numba", "lstm-tokens", 1), NUMBA_CACHE_DIR=cache)[0]
    warm, peer = (
        run(steps(contender, "lstm-tokens", 1), 3)[0] for contender in ("numba", "pytorch")
    )
    print(
        f"First step: {cold:.1f} s with compiling; then {warm:.2f} s, {warm / peer:.2f}× PyTorch's"
    )
    for row in ("lstm", "cnn"):
        run(steps("numba", row, 1))  # Fill the cache.
        peaks = {contender: run(steps(contender, row, 10))[1] for contender in _CONTENDERS}
        listed = (
            f"{who} {peak:.0f} MiB ({peak / peaks['pytorch']:.2f}×)" for who, peak in peaks.items()
        )
        print(f"Peak memory, {row}: {', '.join(listed)}")


if __name__ == "__main__":
    main()
