"""What the machine offers this process."""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterator

from tapeloom.internal import read_limits


def usable_cores() -> int:
    """Count the cores that affinity, container quotas and `OMP_NUM_THREADS` leave."""
    limits: list[float] = [os.cpu_count() or 1, *_cpu_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(KeyError, ValueError):
        # A list gives a count for each level of nesting, outermost first.
        limits.append(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    return max(1, math.floor(min(limits)))


def _cpu_quotas() -> Iterator[float]:
    """Yield the quotas, in cores, of this process's control groups."""
    version_1 = read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in (*read_limits("", "cpu.max"), *version_1):
        if quota > 0:
            yield quota / period


@functools.cache
def processor_name() -> str:
    """Name the processor's type."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        fields: dict[str, str] = {}
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
        named = [
            f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields
        ]
        return ", ".join([fields.get("model name", platform.machine()), *named])
    return platform.processor() or platform.machine()
