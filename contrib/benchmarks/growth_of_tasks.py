"""How the tasks' costs grow: each case at one size and at ten times that size.

A ratio of CPU times near 10 is linear growth, and one near 100 is quadratic. A case whose fixed
costs dominate stays below 10.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl

import tapeloom as tl

Work = Callable[[], object]
Case = Callable[[int, Path], Work]
PLACEMENT: dict[str, Any] = {"backend": "numpy", "threads": 1}


def noise(*shape: int) -> tl.Array:
    """Return numbers from 1 to 9."""
    return np.random.default_rng(0).uniform(1, 9, shape)


def numbers_file(path: Path, names: Sequence[str], rows: int = 20, mark: str = ".") -> Path:
    """Write numbers with three decimals, such as 1.234, which could also be thousands."""
    separator = ";" if mark == "," else ","
    lines = [
        [f"{value:.3f}".replace(".", mark) for value in row] for row in noise(rows, len(names))
    ]
    lines[0][0] = f"1{mark}5"  # The one cell that shows which mark is the decimal one.
    path.write_text("\n".join(separator.join(line) for line in [names, *lines]))
    return path


def numbered(count: int, prefix: str = "c") -> list[str]:
    """Return column names."""
    return [f"{prefix}{index}" for index in range(count)]


def table_training(data: Any, target: str | int = 0) -> Callable[[], Any]:
    """Return the work of reading a table and training on it for one step."""
    return functools.partial(tl.tasks.TableModel.train, data, target, max_steps=1, **PLACEMENT)


def forecasting(data: Any, horizon: int = 1, **settings: Any) -> Work:
    """Return the work of training for one step, and forecasting."""

    def work() -> object:
        forecaster = tl.tasks.Forecaster(horizon, **settings, **PLACEMENT)
        forecaster.fit(data, max_steps=1)
        return forecaster.predict(data)

    return work


def header_in_another_case(size: int, path: Path) -> Work:
    """Predict from a file whose header is in capitals."""
    model = table_training(numbers_file(path, numbered(size)))()
    return functools.partial(model.predict, numbers_file(path, numbered(size, "C")))


def far_cell(size: int, path: Path) -> Work:
    """Train on a workbook with a note in column `size`."""
    book = openpyxl.Workbook()
    for row in [["a", "b"], *noise(2000, 2).tolist()]:
        book.active.append(row)
    book.active.cell(1, size, "note")
    book.save(path)
    return table_training(path)


def labels(size: int) -> dict[str, Any]:
    """Return a table with `size` labels, each in ten rows."""
    return {"label": numbered(size) * 10, "y": noise(10 * size)}


def alphabet(size: int, path: Path) -> Work:
    """Train for one step on a text with `size` different characters."""
    text = "".join(chr(0x4E00 + index % size) for index in range(20_000))
    recipe = tl.tasks.TextRecipe(units=16, max_symbols=size)
    return lambda: tl.tasks.TextModel.train(text, recipe=recipe, max_steps=1, **PLACEMENT)


CASES: dict[str, tuple[int, Case]] = {
    "columns with three decimals": (
        300,
        lambda size, path: table_training(numbers_file(path, numbered(size))),
    ),
    "columns with decimal commas": (
        300,
        lambda size, path: table_training(numbers_file(path, numbered(size), mark=",")),
    ),
    "columns with a header in another case": (300, header_in_another_case),
    "columns with one name": (
        300,
        lambda size, path: table_training(numbers_file(path, "c" * size)),
    ),
    "rows of a file": (3000, lambda size, path: table_training(numbers_file(path, "abc", size))),
    "the column of a workbook's far cell": (1600, far_cell),
    "categories of a column": (500, lambda size, _: table_training(labels(size), "y")),
    "classes": (100, lambda size, _: table_training(labels(size), "label")),
    "symbols of an alphabet": (400, alphabet),
    "a forecast's horizon": (120, lambda size, _: forecasting(noise(12_000), size)),
    "a forecast's window": (400, lambda size, _: forecasting(noise(12_000), window=size)),
    "rows of a series": (3000, lambda size, _: forecasting(noise(size))),
    "series": (100, lambda size, _: forecasting(labels(size), target="y", series="label")),
}


def cpu_seconds(case: Case, size: int) -> float:
    """Return the process's CPU time for a case, as the least of two runs."""
    with tempfile.TemporaryDirectory() as folder:
        work, times = case(size, Path(folder, "table")), []
        for _ in range(2):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    """Print a Markdown row for each case."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| What grows | Sizes | CPU seconds | Ratio |\n|---|---|---|---|")
    for name, (size, case) in CASES.items():
        small, large = cpu_seconds(case, size), cpu_seconds(case, 10 * size)
        figures = f"{small:.3f}, {large:.3f} | {large / small:.1f}"
        print(f"| {name} | {size:,}, {10 * size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
