"""The Numba backend's class. Numba itself is imported only when a backend is made."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tapeloom as tl
from tapeloom.extend import delaying_forks, import_extra
from tapeloom.internal import CompiledSteps, StepParts
from tapeloom_plugins.backends.numpy.backend import NumpyBackend, has_numba

NO_KERNEL = "no kernel"
"""The key under which a site's memo holds the reason why it runs on NumPy."""


class NumbaBackend(NumpyBackend):
    """The NumPy backend, with compiled float32 kernels in place of the layers that have one."""

    name = "numba"
    priority = 10

    def __init__(self, threads: int | None = None) -> None:
        if import_extra("numba", "fast", "The numba backend").config.DISABLE_JIT:
            raise tl.PluginError(
                "The numba backend needs Numba's compiler, but NUMBA_DISABLE_JIT turns it off. "
                "Unset that variable, or use backend='numpy'."
            )
        super().__init__(threads)

    @classmethod
    def installed(cls) -> bool:
        return has_numba()

    def processor(self) -> str:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.blocks.target import LANES

        return f"{super().processor()}, {LANES} lanes{', 16-bit products' * self._is_mixed}"

    def why_no_mixed_precision(self) -> str:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.blocks import target

        return "" if target.FAST_PAIRS else "this processor has no fast 16-bit products"

    @property
    def _is_mixed(self) -> bool:
        return self.mixed_precision and not self.why_no_mixed_precision()

    def tune(self, sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.selection import tune

            return tune(sites, outputs, self.threads, mixed=self._is_mixed)

    def why_no_kernel(self, site: tl.Site) -> str:
        return str(site.memo.get(NO_KERNEL, ""))

    def join(self, steps: Sequence[Callable[[], Any]]) -> Callable[[], Any] | None:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.blocks.programs import Program, in_turn

        return in_turn(steps) if all(isinstance(step, Program) for step in steps) else None

    def prepare_norm(self, flat: tl.Array) -> Callable[[], float]:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.updates import SquareNorm

            return SquareNorm(flat, self.threads)

    def prepare_update(
        self, optimizer: tl.Optimizer, updates: Sequence[tl.Update]
    ) -> Callable[[float, int, float], Any]:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
            from tapeloom_plugins.backends.numba.updates import CompiledUpdate
            from tapeloom_plugins.formulas.recording import TraceError

            try:
                return CompiledUpdate(optimizer, updates, self.threads, self.memo)
            except (TraceError, UncompilableError):
                return super().prepare_update(optimizer, updates)

    def prepare_steps(self, parts: StepParts) -> CompiledSteps | None:
        with delaying_forks():
            from tapeloom_plugins.backends.numba.steps import compile_steps

            return compile_steps(parts, self.threads)
