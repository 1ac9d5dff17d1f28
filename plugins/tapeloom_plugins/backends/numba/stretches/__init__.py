"""Stretches: neighbouring sites that are compiled as one formula, with batch and time left free.

A recurrence takes in the maths before and after it, as far as the loss, so that a vector of rows
stays in cache from its input to its result. So does a narrow network, and in float64 any stretch.
`finding` decides where one begins and ends, and `stretch` gathers its formula.
"""

from collections.abc import Sequence

import tapeloom as tl

_MOST_WEIGHTS, _FEWEST_ROWS = 1024, 256


def narrow_network(sites: Sequence[tl.Site]) -> list[tl.Site]:
    """Return the sites with weights, if all are Dense and fill the lanes better with their rows."""
    found = [site for site in sites if site.parameters]
    for site in found:
        if type(site.node.layer) is not tl.layers.Dense or site.inputs[0].shape[0] < _FEWEST_ROWS:
            return []
    return found if sum(site.parameters["weight"].size for site in found) <= _MOST_WEIGHTS else []
