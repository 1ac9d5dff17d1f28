"""Training steps and streaming beside PyTorch, JAX and ONNX Runtime, as ratios in one run."""

import contextlib
from importlib import metadata
from typing import Any

import click
import workers
from contenders.with_tapeloom import build
from rows import LARGE, MAIN, ROWS, Row

ALL = ROWS | LARGE
OURS = ("tapeloom-numba", "tapeloom-numpy")
ONE_THREAD = "tapeloom-numba on one thread"
COMPILED = "pytorch-compiled"
ON_GPU = {
    "tapeloom-cupy": "CuPy",
    "tapeloom-numba": "Numba",
    "pytorch-cuda": "PyTorch, eager",
    "pytorch-cuda-graph": "as a graph",
    "pytorch-cuda-graph-compiled": "compiled too",
}
ENOUGH_OF_THE_LIMIT = 0.9
"""Where a target would take more of the machine's matrix rate than this, this is the target."""
HEADINGS = (
    *("row", "Numba", "NumPy", "PyTorch or ORT", "JAX", "Numba over the faster peer"),
    *("target", "share of the limit", "NumPy over PyTorch or ORT", "over one thread"),
)


def measure(name: str, cores: int, processes: dict[str, Any], rounds: int) -> dict[str, float]:
    """Time a row on the CPU."""
    row, peers = ALL[name], ["pytorch", "jax"] if name in MAIN else ["pytorch"]
    if row.kind == "stream":
        peers = ["onnxruntime"]
    elif not row.recurrent:  # torch.compile leaves PyTorch's recurrent layers as they are.
        peers.append(COMPILED)
    return race(row, [*OURS, *peers, *[ONE_THREAD] * (cores > 1)], cores, processes, rounds)


def race(
    row: Row, contenders: list[str], cores: int, processes: dict[str, Any], rounds: int
) -> dict[str, float]:
    """Check that the contenders agree, then return each one's best round, taking turns."""
    entrants = {
        who: workers.Entrant(processes[who], *((OURS[0], 1) if who == ONE_THREAD else (who, cores)))
        for who in contenders
    }
    workers.check(row, build(row, backend="numpy").parameters.copied(), entrants)
    return workers.take_turns(entrants, rounds, 0.15)


def report(name: str, seconds: dict[str, float], rate: float, targeted: bool) -> str:
    """Return a row of the table. Unless `targeted`, the aim is only to be ahead."""
    row, ours, base = ALL[name], *(seconds[who] for who in OURS)
    peer = min(value for who, value in seconds.items() if "tapeloom" not in who)
    first_peer = min((seconds[who] for who in seconds if "pytorch" in who), default=peer)
    share = 0.0 if row.kind == "stream" else row.multiply_adds() / rate / ours
    target = row.target if targeted else 1.0
    verdict = "" if peer / ours >= target else " missed"
    if verdict and targeted and share >= ENOUGH_OF_THE_LIMIT:
        verdict = f", capped at {ENOUGH_OF_THE_LIMIT:.0%} of the limit"
    cells = [
        name,
        *map(workers.microseconds, (ours, base, first_peer, seconds.get("jax"))),
        f"{peer / ours:.2f}×",
        f"{target:g}×{verdict}",
        f"{share:.0%}" if share else "",
        f"{first_peer / base:.2f}×",
        f"{seconds[ONE_THREAD] / ours:.2f}×" if ONE_THREAD in seconds else "",
    ]
    return f"| {' | '.join(cells)} |"


def beside_a_gpu(names: tuple[str, ...], cores: int, rounds: int) -> None:
    """Print the table for the CuPy backend."""
    print(build(ROWS["mlp-tiny"], backend="cupy").backend.processor(), "\n")
    headings = ("row", *ON_GPU.values(), "CuPy over eager PyTorch", "over its best", "over Numba")
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    workers.confine(cores)
    with contextlib.ExitStack() as stack:
        processes = {who: stack.enter_context(workers.new_process()) for who in ON_GPU}
        for name in names or [*(name for name in MAIN if name != "stream"), "lstm-ragged", *LARGE]:
            row = ALL[name]
            contenders = [who for who in ON_GPU if not (row.recurrent and "compiled" in who)]
            seconds = race(row, contenders, cores, processes, rounds)
            best = min(seconds[who] for who in contenders if "pytorch" in who)
            others = seconds["pytorch-cuda"], best, seconds["tapeloom-numba"]
            cells = [name, *(workers.microseconds(seconds.get(who)) for who in ON_GPU)]
            cells += [f"{other / seconds['tapeloom-cupy']:.2f}×" for other in others]
            print(f"| {' | '.join(cells)} |", flush=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ALL)))
@click.option("--cores", multiple=True, type=int, default=(1, 2), help="Core counts to run on.")
@click.option("--rounds", default=8, help="Turns that each contender gets.")
@click.option("--avx2", is_flag=True, help="Hold every contender to AVX2.")
@click.option("--gpu", is_flag=True, help="Time the CuPy backend, with Numba on the most cores.")
def main(
    names: tuple[str, ...], cores: tuple[int, ...], rounds: int, avx2: bool, gpu: bool
) -> None:
    """Time the named rows, or all of them."""
    packages = ("tapeloom", "numpy", "numba", "torch", "jax", "onnxruntime")
    print(", ".join(f"{package} {metadata.version(package)}" for package in packages))
    print(build(ROWS["mlp-tiny"], backend="numpy").backend.processor())
    if gpu:
        beside_a_gpu(names, max(cores), rounds)
        return
    for count in cores:
        workers.confine(count, avx2=avx2)
        with contextlib.ExitStack() as stack:
            everyone = (*OURS, ONE_THREAD, "pytorch", COMPILED, "jax", "onnxruntime")
            processes = {who: stack.enter_context(workers.new_process()) for who in everyone}
            rate, blas = processes["tapeloom-numpy"].submit(workers.matrix_rate).result()
            print(f"\n{count} core(s). Limit: {2e-9 * rate:.0f} GFLOP/s ({blas}). Times in µs.\n")
            print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
            for name in names or ROWS:
                seconds = measure(name, count, processes, rounds)
                print(report(name, seconds, rate, count == 1 and not avx2), flush=True)


if __name__ == "__main__":
    main()
