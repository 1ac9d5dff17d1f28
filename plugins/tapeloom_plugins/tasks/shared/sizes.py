"""Refusing a size that cannot fit in memory, before any time is spent on it."""

import mmap

import tapeloom as tl

_BYTES_PER_WEIGHT = 16  # A float32, its gradient and Adam's two moments.
_BYTES_PER_LAYER = 10_000


def check_fits(what: str, size: int) -> None:
    """Refuse `what`, which takes at least `size` bytes, if the system would not give that many."""
    try:
        mmap.mmap(-1, max(size, 1)).close()  # No page is touched, so this costs nothing.
    except (OSError, OverflowError):
        raise tl.UsageError(
            f"{what} would take at least {size // 10**9:,} GB, which is more memory than there "
            "is. Choose a smaller size."
        ) from None


def check_network_fits(settings: str, weights: int, layers: int = 1) -> None:
    """Refuse a network that could not be trained. `settings` names what decides its size."""
    size = weights * _BYTES_PER_WEIGHT + layers * _BYTES_PER_LAYER
    check_fits(f"Training with {settings}", size)
