"""Damage, told apart from the other reasons that a file cannot be read."""

from pathlib import Path

import tapeloom as tl


class DamageError(tl.FileError):
    """The bytes are not those that were written, so an older checkpoint may stand in."""


def damage(path: Path, *faults: str) -> DamageError:
    """Return the error that lists a file's faults."""
    listed = "; ".join(faults[:8]) + (f"; and {len(faults) - 8} more" if len(faults) > 8 else "")
    return DamageError(f"{path} is damaged: {listed}. Use a backup or an earlier checkpoint.")
