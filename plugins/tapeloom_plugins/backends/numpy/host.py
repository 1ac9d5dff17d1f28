"""What the machine offers this process."""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that affinity, container quotas and `OMP_NUM_THREADS` leave."""
    limits: list[float] = [os.cpu_count() or 1, *_cpu_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(KeyError, ValueError):
        # A list gives a count for each level of nesting, outermost first.
        limits.append(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    return max(1, math.floor(min(limits)))


def _own_cgroups() -> dict[str, str]:
    """Return this process's control groups, by their controllers. Version 2's are named ""."""
    with contextlib.suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        return {controllers: group.strip("/") for _, controllers, group in lines}
    return {}


def _cpu_quotas() -> Iterator[float]:
    """Yield the quotas, in cores, of this process's control groups."""
    groups = _own_cgroups()
    yield from _quotas_above(_CGROUPS, groups.get("", ""), "cpu.max")
    controllers = next((names for names in groups if "cpu" in names.split(",")), "cpu")
    for mount in {"cpu", controllers}:
        group = groups.get(controllers, "")
        yield from _quotas_above(_CGROUPS / mount, group, "cpu.cfs_quota_us", "cpu.cfs_period_us")


def _quotas_above(root: Path, group: str, *names: str) -> Iterator[float]:
    """Yield the quotas of a group and its parents. The files `names` hold a quota and a period."""
    for folder in (Path(group), *Path(group).parents):
        try:
            text = " ".join((root / folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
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
