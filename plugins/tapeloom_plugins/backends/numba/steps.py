"""Whole training steps, any number of them in one call from Python."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils

import tapeloom as tl
from tapeloom.internal import StepParts
from tapeloom_plugins.backends.numba.blocks import threads
from tapeloom_plugins.backends.numba.blocks.atomics import publish
from tapeloom_plugins.backends.numba.blocks.compiling import external, inlined
from tapeloom_plugins.backends.numba.blocks.emitting import BYTE, DOUBLE, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.memory import address, read, read_long, write
from tapeloom_plugins.backends.numba.blocks.programs import (
    Check,
    Program,
    Work,
    chained,
    each_step,
    kernel,
)
from tapeloom_plugins.backends.numba.blocks.workspaces import workspace
from tapeloom_plugins.backends.numba.kernels.embedding import RowSums
from tapeloom_plugins.backends.numba.updates import CompiledUpdate, SquareNorm, Table, quick_view

_SUM, _WEIGHT, _NORM, _SCALE, _CLIP, _COUNT, _STEPS, _RATES, _TAKEN, _IS_SOUND = range(10)
"""The float64 that Python and the kernel exchange. With 0 `_STEPS`, only the passes run."""
_LARGEST_NORM = 1e30  # Any order of adding the squares stays finite below this.
_run = external("run", lambda: ctypes.cast(threads.run, ctypes.c_void_p).value or 0, 5)


@instructions(numba.types.CPointer(numba.float64))
def _doubles(emitter: Emitter, start: Any) -> Any:
    return emitter.builder.bitcast(emitter.pointer(start), DOUBLE.as_pointer())


@instructions()
def _copy_bytes(emitter: Emitter, target: Any, source: Any, count: Any) -> None:
    target, source = (emitter.builder.inttoptr(at, BYTE.as_pointer()) for at in (target, source))
    cgutils.raw_memcpy(emitter.builder, target, source, count, 1)


@inlined
def _number(start: int, index: int, is_wide: int) -> Any:
    return _doubles(start)[index] if is_wide else np.float64(read(start + index))


@inlined
def _is_raised(flags: int, count: int) -> bool:
    """Return whether any flag is set, and clear them all."""
    found = 0
    for at in range(count):
        found |= read_long(read_long(flags, at), 1)
        publish(read_long(flags, at), 1, 0)
    return found != 0


class _Job(NamedTuple):
    control: int
    tables: tuple[int, int, int]  # Of the forward pass, the backward one and the updates.
    entries: tuple[int, int, int]
    threads: int
    mailboxes: int
    copies: int  # Rows of int64: a buffer, its stack and its size, all in bytes.
    input_count: int
    copy_count: int
    loss: int
    seed: int
    is_mean: int
    is_wide: int
    flags: int
    flag_count: int
    norms: int
    norm_count: int
    updates: int  # The address of each one's rate, count and factor.
    update_count: int


@kernel
def _take_steps(job: _Job) -> None:
    control = _doubles(job.control)
    steps, control[_IS_SOUND] = int(control[_STEPS]), 0
    for step in range(max(steps, 1)):
        for at in range(0, 3 * job.input_count if steps else 0, 3):
            size = read_long(job.copies, at + 2)
            _copy_bytes(
                read_long(job.copies, at), read_long(job.copies, at + 1) + step * size, size
            )
        _run(job.tables[0], job.entries[0], job.threads, job.mailboxes, workspace())
        total, weight = _number(job.loss, 0, job.is_wide), _number(job.loss, 1, job.is_wide)
        factor = control[_SCALE] / weight if job.is_mean else control[_SCALE]
        if _is_raised(job.flags, job.flag_count) or not (
            weight > 0 and math.isfinite(total * factor)
        ):
            return
        for at in range(3 * job.input_count, 3 * job.copy_count if steps else 0, 3):
            size = read_long(job.copies, at + 2)
            _copy_bytes(
                read_long(job.copies, at + 1) + step * size, read_long(job.copies, at), size
            )
        for at in range(2):
            if job.is_wide:
                _doubles(job.seed)[at] = factor
            else:
                write(job.seed + at, factor)
        _run(job.tables[1], job.entries[1], job.threads, job.mailboxes, workspace())
        norm = 0.0
        for at in range(job.norm_count):
            norm += _number(job.norms, at, job.is_wide)
        if _is_raised(job.flags, job.flag_count) or not norm < _LARGEST_NORM:
            return
        if not steps:
            control[_SUM], control[_WEIGHT], control[_NORM] = total, weight, norm
            control[_IS_SOUND] = 1
            return
        factor = min(1.0, control[_CLIP] / (math.sqrt(norm) + 1e-6)) if control[_CLIP] else 1.0
        for at in range(job.update_count):
            numbers = _doubles(read_long(job.updates, at))
            numbers[0] = _doubles(int(control[_RATES]))[step * job.update_count + at]
            numbers[1], numbers[2] = control[_COUNT] + step, factor
        _run(job.tables[2], job.entries[2], job.threads, job.mailboxes, workspace())
        control[_TAKEN] = step + 1


def compile_steps(parts: StepParts, thread_count: int) -> "Steps | None":
    """Return the steps, unless some part of them needs Python."""
    inputs = {(address(array), array.shape) for array in parts.inputs}
    for step in each_step([*parts.forward, *parts.backward]):
        if isinstance(step, Check):
            if step.when == "always" and (address(step.array), step.array.shape) not in inputs:
                return None
        elif not isinstance(step, Program):
            return None
    updates = [update for update in parts.updates if isinstance(update, CompiledUpdate)]
    return Steps(parts, updates, thread_count) if len(updates) == len(parts.updates) else None


class Steps:
    """The backend's `CompiledSteps`."""

    def __init__(self, parts: StepParts, updates: list[CompiledUpdate], thread_count: int) -> None:
        unseen = {(address(array), array.shape) for array in parts.unseen}
        tables = {
            step: Table(step)
            for step in parts.backward
            if isinstance(step, RowSums)
            and (address(step.gradient), step.gradient.shape) in unseen
            and all(update.can_skip_rows(step.gradient) for update in updates)
        }
        sparse = list(tables.values())
        norm = SquareNorm(parts.gradients, thread_count, sparse)
        backward = [tables[step].program if step in tables else step for step in parts.backward]
        self._update = chained(update.by_rows(sparse) for update in updates)
        programs = _joined(parts.forward), _joined([*backward, norm.program]), self._update
        checks = [s for s in each_step([*parts.forward, *backward]) if isinstance(s, Check)]
        places = {address(array): at for at, array in enumerate(parts.inputs)}
        self._checks = [(c, places[address(c.array)]) for c in checks if c.when == "always"]
        flags = np.array([address(c.array) for c in checks if c.when == "flagged"], np.int64)
        numbers = np.array([address(update.numbers) for update in updates], np.int64)
        buffers = [*parts.inputs, *parts.outputs]
        self._copies = np.array([(a.ctypes.data, 0, a.nbytes) for a in buffers], np.int64)
        control = np.zeros(_IS_SOUND + 1)
        self._control, self.taken = quick_view(control), control[_TAKEN:][:1]
        self._numbers = [quick_view(update.numbers) for update in updates]
        self._threads = max(program.threads for program in programs)
        job = _Job(
            control=address(control),
            tables=tuple(address(program.table) for program in programs),  # type: ignore[arg-type]
            entries=tuple(len(program.table) for program in programs),  # type: ignore[arg-type]
            threads=self._threads,
            mailboxes=threads.MAILBOXES,
            copies=address(self._copies),
            input_count=len(parts.inputs),
            copy_count=len(buffers),
            loss=address(parts.outputs[0]),
            seed=address(parts.seed),
            is_mean=parts.is_mean,
            is_wide=parts.gradients.dtype == np.float64,
            flags=address(flags),
            flag_count=len(flags),
            norms=address(norm.parts),
            norm_count=len(norm.parts),
            updates=address(numbers),
            update_count=len(numbers),
        )
        self._program = _take_steps(job, parts, programs, flags, numbers, norm)

    def passes(self, scale: float) -> Sequence[float] | None:
        control = self._control
        try:
            for check, _ in self._checks:
                check()
        except tl.UsageError:
            return None
        control[_SCALE], control[_STEPS] = scale, 0
        if self._threads > 1:
            threads.wake(self._threads)
        self._program()
        return (control[_SUM], control[_WEIGHT], control[_NORM]) if control[_IS_SOUND] else None

    def update(self, rates: Sequence[float], count: int, factor: float) -> None:
        for at, numbers in enumerate(self._numbers):
            numbers[0], numbers[1], numbers[2] = rates[at], count, factor
        self._update()

    def take(
        self,
        stacks: Sequence[tl.Array],
        rates: tl.Array,
        count: int,
        scale: float,
        clip_norm: float | None,
    ) -> None:
        control = self._control
        try:
            for check, at in self._checks:
                check.function(stacks[at])
        except tl.UsageError:
            return
        self._copies[:, 1] = [stack.ctypes.data for stack in stacks]
        control[_SCALE], control[_CLIP], control[_COUNT] = scale, clip_norm or 0, count
        control[_STEPS], control[_RATES] = len(rates), address(rates)
        threads.wake(self._threads)
        self._program()


def _joined(steps: Iterable[Work]) -> Program:
    return chained(step for step in each_step(steps) if isinstance(step, Program))
