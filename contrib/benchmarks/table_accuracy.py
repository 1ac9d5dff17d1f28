"""Accuracy on real tables: `TableModel` beside gradient boosting, both at their defaults.

Both get the same rows and one thread. The tables are in the folder that TAPELOOM_TEST_DATA names.
Times are CPU seconds of training, without imports and compilation. It prints a Markdown table.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import tapeloom as tl


class Split(NamedTuple):
    """Rows to train and to test on. The last column is the target."""

    training: pd.DataFrame
    test: pd.DataFrame


class Case(NamedTuple):
    """A table: its title, whether its target is a class, and its split for a folder and a seed."""

    title: str
    has_classes: bool
    split: Callable[[Path, int], Split]


class Result(NamedTuple):
    """The test accuracy or RMSE, and the CPU seconds of training."""

    score: float
    seconds: float


def at_random(title: str, file: str, target: str, *, has_classes: bool) -> Case:
    """Return a case that tests on a random quarter of the rows, stratified for classes."""

    def split(folder: Path, seed: int) -> Split:
        rows = pd.read_csv(folder / file)
        rows[target] = rows.pop(target)
        strata = rows[target] if has_classes else None
        return Split(*train_test_split(rows, test_size=0.25, random_state=seed, stratify=strata))

    return Case(title, has_classes, split)


def without_header(path: Path) -> pd.DataFrame:
    """Read a file of UCI's, which has no header and `?` for a missing value."""
    return pd.read_csv(path, header=None, skipinitialspace=True, na_values="?").add_prefix("column")


def adult(folder: Path, seed: int) -> Split:
    """Return the data set's own split. Its test labels end in a full stop."""
    training, test = (without_header(folder / f"adult-{part}.csv") for part in ("train", "test"))
    return Split(training, test.assign(column14=test["column14"].str.rstrip(".")))


def abalone(folder: Path, seed: int) -> Split:
    """Return the data set's own split."""
    rows = without_header(folder / "abalone.csv")
    return Split(rows[:3133], rows[3133:])


CASES = {
    "wines": at_random("White wines", "whitewines.csv", "quality", has_classes=True),
    "concrete": at_random("Concrete", "concrete.csv", "strength", has_classes=False),
    "credit": at_random("Credit", "credit.csv", "default", has_classes=True),
    "letters": at_random("Letters", "letterdata.csv", "letter", has_classes=True),
    "adult": Case("Adult", True, adult),
    "abalone": Case("Abalone", False, abalone),
}


def score(case: Case, split: Split, predictions: Any) -> float:
    """Return the accuracy or the RMSE."""
    actual = split.test.iloc[:, -1].to_numpy()
    if case.has_classes:
        return float(np.mean(predictions == actual))
    return float(np.sqrt(np.mean((predictions - actual) ** 2)))


def run_tapeloom(case: Case, split: Split, seed: int) -> Result:
    """Train and test a `TableModel`."""
    tl.tasks.TableModel.train(split.training, -1, threads=1, max_steps=30)
    start = time.process_time()
    model = tl.tasks.TableModel.train(split.training, -1, threads=1, seed=seed)
    seconds = time.process_time() - start
    return Result(score(case, split, model.predict(split.test).values), seconds)


def run_boosting(case: Case, split: Split, seed: int) -> Result:
    """Train and test scikit-learn's histogram gradient boosting, with texts as categories."""
    inputs = pd.concat(split).iloc[:, :-1]
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    kind = HistGradientBoostingClassifier if case.has_classes else HistGradientBoostingRegressor
    model = kind(categorical_features="from_dtype", random_state=seed)
    start, rows = time.process_time(), len(split.training)
    model.fit(inputs.iloc[:rows], split.training.iloc[:, -1])
    seconds = time.process_time() - start
    return Result(score(case, split, model.predict(inputs.iloc[rows:])), seconds)


def compare(case: Case, folder: Path, seeds: int) -> str:
    """Return a case's row of the table, with means over the seeds."""
    splits = [case.split(folder, seed) for seed in range(seeds)]
    ours, theirs = (
        Result(*np.mean([run(case, split, seed) for seed, split in enumerate(splits)], axis=0))
        for run in (run_tapeloom, run_boosting)
    )
    wins = ours.score > theirs.score if case.has_classes else ours.score < theirs.score
    return (
        f"| {case.title} | {'accuracy' if case.has_classes else 'RMSE'} | {ours.score:.3f} | "
        f"{theirs.score:.3f} | {'Tapeloom' if wins else 'boosting'} | "
        f"{ours.seconds / theirs.seconds:.1f} |"
    )


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not (data := os.environ.get("TAPELOOM_TEST_DATA")):
        parser.error("Set TAPELOOM_TEST_DATA to the folder that holds tables/.")
    print("| Table | Figure | Tapeloom | Boosting | Better | Time, as a multiple of boosting's |")
    print("|---|---|---|---|---|---|")
    with threadpool_limits(1):
        for name in arguments.tables:
            print(compare(CASES[name], Path(data, "tables"), arguments.seeds), flush=True)


if __name__ == "__main__":
    main()
