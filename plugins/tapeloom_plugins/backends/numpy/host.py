"""What the machine offers this process."""

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that affinity, container quotas and `OMP_NUM_THREADS` leave."""
    limits: list[float] = [os.cpu_count() or 1, *cpu_quotas(_CGROUPS, _own_cgroup())]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, math.floor(min(limits)))


def _own_cgroup() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                return line[3:].strip("/")
    return ""


def cpu_quotas(root: Path, group: str) -> list[float]:
    """Return the quotas, in cores, of a control group and those above it."""
    files = [[root / folder / "cpu.max"] for folder in (Path(group), *Path(group).parents)]
    files.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])
    quotas = []
    for paths in files:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            quotas += [quota / period] if quota > 0 else []
    return quotas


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
