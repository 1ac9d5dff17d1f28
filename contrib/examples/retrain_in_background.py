"""A service that keeps forecasting while a worker thread retrains its model.

    python contrib/examples/retrain_in_background.py

It needs only the base install. The hourly load is made up, and its daily pattern changes halfway.
"""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

import tapeloom as tl

DAY = 24


def readings(days: int, change: int = 40) -> "tl.tasks.Series":
    """Return the first days of a load whose evening peak doubles from day `change` on."""
    hours = np.arange(days * DAY)
    evening = np.exp(-0.5 * ((hours % DAY - 19) / 2) ** 2) * np.where(hours < change * DAY, 15, 30)
    noise = np.random.default_rng(0).normal(0, 1.5, len(hours))
    load = 50 - 10 * np.cos(2 * np.pi * hours / DAY) + evening + noise
    return tl.tasks.Series(load, np.datetime64("2024-01-01T00") + hours)


def main() -> None:
    """Train, retrain in the background, and cancel a second retraining."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="load.tape", help="where to keep the model in use")
    parser.add_argument("--max-seconds", type=float, default=20, help="the limit on retraining")
    parser.add_argument("--max-steps", type=int, help="the limit on each training")
    options = parser.parse_args()

    forecaster = tl.tasks.Forecaster(horizon=DAY, threads=1)
    print(forecaster.fit(readings(days=40), max_steps=options.max_steps))
    forecaster.save(options.out)

    latest, cancel = readings(days=80), threading.Event()
    limits = {"max_seconds": options.max_seconds, "max_steps": options.max_steps, "cancel": cancel}
    with ThreadPoolExecutor(1) as worker:
        try:
            job, served = worker.submit(forecaster.retrain, latest, **limits), 0
            while not job.done():
                forecaster.predict(latest)  # The old model answers until a better one is ready.
                served += 1
                wait([job], timeout=0.02)
            print(f"\nServed {served} forecasts while retraining.\n{job.result()}")
            if job.result().replaced:
                forecaster.save(options.out)  # Atomic: a crash leaves the old file or the new one.

            job = worker.submit(forecaster.retrain, readings(days=81), **limits)
        finally:
            cancel.set()  # The service shuts down, and the worker stops after its step.
        print(job.result())

    peak = tl.tasks.Forecaster.load(options.out).predict(latest).prediction.max()
    print(f"Tomorrow's peak, from {options.out}: {peak:.1f}")


if __name__ == "__main__":
    main()
