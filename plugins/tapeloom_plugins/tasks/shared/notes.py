"""Notes: sentences on what was left out of the data, repaired or assumed.

They name the user's files and quote their cells, so they are told and never stored.
"""

import logging
from collections.abc import Iterable


def tell(notes: Iterable[str]) -> None:
    """Log each note as a warning, which Python shows unless the program has set up logging."""
    for note in notes:
        logging.getLogger("tapeloom").warning("Note: %s", note)
