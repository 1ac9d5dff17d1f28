"""Moving between UTC and the clocks of a time zone."""

import datetime

import numpy as np

import tapeloom as tl


def to_local(times: tl.Array, zone: datetime.tzinfo) -> tl.Array:
    """Return what the zone's clocks show at these times, which are in UTC."""
    distinct, places = np.unique(times, return_inverse=True)
    offsets = [
        time and time.replace(tzinfo=datetime.UTC).astimezone(zone).utcoffset()
        for time in distinct.tolist()
    ]
    local: tl.Array = times + np.array(offsets, "timedelta64[us]")[places]
    return local


def to_utc(local: tl.Array, zone: datetime.tzinfo | None) -> tl.Array:
    """Undo `to_local`. A time that the clocks skip moves forward."""
    if zone is None:
        return local
    # The offset depends on the answer, so a first guess finds it.
    guess = local - (to_local(local, zone) - local)
    times = local - (to_local(guess, zone) - guess)
    found: tl.Array = np.where(to_local(times, zone) == local, times, np.maximum(guess, times))
    return found


def times_of_day(times: tl.Array) -> int:
    """Count the different times of day."""
    return len(np.unique(times - times.astype("datetime64[D]")))
