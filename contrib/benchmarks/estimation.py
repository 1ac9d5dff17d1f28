"""`estimate` beside its peers, once compiled: many fits, one GARCH, and FSRS.

The many fits are of GARCH(1, 1), to simulated series of 500 returns. SciPy's L-BFGS-B fits a
sample of them one by one over a jitted JAX gradient, and gives no errors. The other two races need
`dem2gbp/dem2gbp.csv` and `fsrs/review_logs.csv`, which `contrib/examples/estimates` describes.
"""

import itertools
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import workers

import tapeloom as tl

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from estimates import fsrs
from recurrences import garch


def timed(run: Callable[[], Any], seconds: float = 0.5) -> tuple[float, Any]:
    """Return the median time of a call after a first one, and its result."""
    result = run()
    return workers.median_seconds(lambda _: run(), [None], seconds), result


def by_scipy(returns: np.ndarray, environment: Path | None) -> tuple[str, float, np.ndarray]:
    """Return JAX's version, the seconds for each row, and the rows' losses."""
    sys.path[:0] = map(str, environment.glob("lib/*/site-packages")) if environment else ()
    import jax
    from scipy.optimize import minimize

    jax.config.update("jax_enable_x64", True)

    def loss(vector: Any, series: Any) -> Any:
        mu, omega, alpha, beta = vector
        shocks = (series - mu) ** 2
        first = omega + (alpha + beta) * shocks.mean()
        _, variances = jax.lax.scan(lambda v, e: (omega + alpha * e + beta * v, v), first, shocks)
        return (jax.numpy.log(2 * np.pi * variances) + shocks / variances).sum() / 2

    jitted, start = jax.jit(jax.value_and_grad(loss)), np.array([0, 0.1, 0.1, 0.7])
    bounds = [(None, None), (1e-9, None), (0, 1), (0, 1)]

    def fit(series: np.ndarray) -> float:
        given = (jax.numpy.asarray(series),)
        return minimize(jitted, start, given, "L-BFGS-B", jac=True, bounds=bounds).fun

    fit(returns[0])
    began, losses = time.perf_counter(), np.array([fit(series) for series in returns])
    return jax.__version__, (time.perf_counter() - began) / len(returns), losses


def many_fits(rows: int, sample: int, old_jax: Path | None) -> None:
    """Print time and memory at two numbers of rows, and the race with SciPy."""
    model, returns = garch.build(), garch.data(rows, 500)[0]["returns"]
    tl.tasks.estimate(model, "value", (returns[:8], None), each=True)
    print("| fits | seconds | µs for each | peak MB | converged |\n|---|---|---|---|---|")
    for count in (rows // 10, rows):
        began = time.perf_counter()
        fit = tl.tasks.estimate(model, "value", (returns[:count], None), each=True)
        each = (time.perf_counter() - began) / count
        tracemalloc.start()
        tl.tasks.estimate(model, "value", (returns[:count], None), each=True)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        cells = f"{each * count:.2f} | {each * 1e6:.0f} | {peak:.0f} | {fit.converged.sum():,}"
        print(f"| {count:,} | {cells} |")
    for environment in dict.fromkeys([None, old_jax]):
        with workers.new_process() as process:
            version, seconds, losses = process.submit(
                by_scipy, returns[:sample], environment
            ).result()
        gaps = fit.loss[:sample] - losses
        print(
            f"SciPy over JAX {version}: {seconds * 1e6:,.0f} µs for each, "
            f"{seconds / each:.1f}× ours. "
            f"Of {sample} optima, ours is lower by 0.001 in {(gaps < -1e-3).sum()} and higher in "
            f"{(gaps > 1e-3).sum()}."
        )


def one_garch(path: Path) -> None:
    """Race `arch` to the estimates and their errors. It starts the variance in a way of its own."""
    import arch

    def theirs() -> np.ndarray:
        fit = arch.arch_model(returns, rescale=False).fit(disp="off", cov_type="classic")
        return np.array([fit.params, fit.std_err])

    returns, model = np.loadtxt(path, skiprows=1), garch.build()
    seconds, fit = timed(lambda: tl.tasks.estimate(model, "value", (returns[None], None)))
    peer, (estimates, _) = timed(theirs)
    function = tl.tasks.LossFunction(model, "value", (returns[None], None))
    named = dict(zip(("mu", "omega", "alpha", "beta"), estimates, strict=True))
    loss = function([named[name] for name in function.names])[0]
    print(
        f"GARCH: {seconds * 1e3:.2f} ms to {fit.loss:.4f}. "
        f"arch: {peer * 1e3:.2f} ms to {loss:.4f}, {peer / seconds:.1f}× ours."
    )


def one_fsrs(path: Path) -> None:
    """Race `fsrs-rs-python` to the log loss at which its optimizer ends."""
    import fsrs_rs_python as peer

    reviews, model, items = fsrs.read(path), fsrs.fsrs.build(), []
    for first, grades, days in zip(
        reviews["first"], reviews["grades"], reviews["days"], strict=True
    ):
        card = list(map(peer.FSRSReview, [first, *grades], [0, *days.astype(int)]))
        items += [peer.FSRSItem(card[: at + 2]) for at in np.flatnonzero(days >= 1)]
    data = fsrs.in_groups(reviews), None
    seconds, weights = timed(lambda: peer.FSRS(peer.DEFAULT_PARAMETERS).compute_parameters(items))
    goal = tl.tasks.LossFunction(model, "value", data)(weights)[0]
    for turns in itertools.count(1):
        if tl.tasks.estimate(model, "value", data, max_iterations=turns).loss <= goal:
            break
    ours, _ = timed(lambda: tl.tasks.estimate(model, "value", data, max_iterations=turns))
    began, best = time.perf_counter(), tl.tasks.estimate(model, "value", data).loss
    print(
        f"FSRS: fsrs-rs-python ends at {goal / len(items):.6f} in {seconds * 1e3:.0f} ms. "
        f"We pass that in {ours * 1e3:.0f} ms, and end at {best / len(items):.6f} in "
        f"{time.perf_counter() - began:.2f} s."
    )


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--rows", default=10_000, help="Separate fits.")
@click.option("--sample", default=200, help="How many of them SciPy makes.")
@click.option(
    "--old-jax",
    type=click.Path(exists=True, path_type=Path),
    envvar="OLD_JAX",
    help="A virtual environment with JAX 0.4.31, which runs small loops faster.",
)
def main(data: Path | None, rows: int, sample: int, old_jax: Path | None) -> None:
    """Time the many fits, and the two races on real data if DATA names its folder."""
    many_fits(rows, min(rows, sample), old_jax)
    if data:
        one_garch(data / "dem2gbp/dem2gbp.csv")
        one_fsrs(data / "fsrs/review_logs.csv")


if __name__ == "__main__":
    main()
