"""Keeping decaying averages out of the denormal range, where some processors crawl."""

import tapeloom as tl

_EVERY = 64
_NEGLIGIBLE = 1e-32


def flush_now_and_then(update: tl.Update) -> None:
    """Zero state that is too small to matter, such as that of dead units."""
    if update.count % _EVERY == 0:
        for array in update.state.values():
            array *= update.xp.abs(array) > _NEGLIGIBLE
