"""The processor that code is compiled for, and the sizes that follow from it."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
X86: bool = binding.get_process_triple().startswith("x86")


def has(feature: str) -> bool:
    """Whether the processor has a feature, by LLVM's name for it."""
    return f"+{feature}" in FEATURES.split(",")


LANES = 16 if has("avx512f") else 8 if has("avx") else 4
"""Floats in a vector register."""
SLOW_MASKS = LANES < 16
"""Whether a few narrow loads or stores beat a masked one, as they do without AVX-512."""
TILE_ROWS = 6
TILE_VECTORS = 2 if X86 and LANES < 16 else 4
"""A tile's sums fill three quarters of the registers: 12 of 16, or 24 of 32."""
PANEL = LANES * TILE_VECTORS
"""Columns in a tile."""
DOT_PAIRS = has("avx512vnni") if LANES == 16 else has("avxvnni")
"""Whether one instruction multiplies pairs of 16-bit integers and adds them to 32-bit sums."""
FAST_PAIRS = DOT_PAIRS or (has("avx2") and NAME == "znver3")
"""Whether such products beat float32. Zen 3 needs two instructions, but runs them side by side."""
