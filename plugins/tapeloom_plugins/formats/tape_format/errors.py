"""The error for a damaged file, as distinct from one that is too new or cannot be opened."""

from pathlib import Path

import tapeloom as tl


class DamageError(tl.FileError):
    """A file's bytes are not those that were written. A run can use an older checkpoint."""


def damage(path: Path, *faults: str) -> DamageError:
    """Return the error that lists a file's faults."""
    listed = "; ".join(faults[:8]) + (f"; and {len(faults) - 8} more" if len(faults) > 8 else "")
    return DamageError(f"{path} is damaged: {listed}. Use a backup or an earlier checkpoint.")
