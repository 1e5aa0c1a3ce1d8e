"""Decides which leases have truly expired.

A lease also runs out when the database stalls, or when its clock jumps ahead, and then the holder
is alive. So a store trusts an expiry only while its own renewals go through at a steady pace, as
those of a living holder then would too.
"""

import math

RENEWALS = 10  # in the time of one lease
# The rest are shares of a lease's length.
OVERDUE = 0.75  # a lease with less than this left has missed renewals
_LONGEST_GAP = 1 / 3  # between two renewals at a steady pace
_TIME_TO_RENEW = 1 / 2  # what holders get after a stall


class ExpiryHorizon:
    """Owns the record of one store's renewals, by the database's clock.

    Attributes:
        time: A lease may be taken if it expires no later than this, and no later than now.
    """

    def __init__(self, lease: float) -> None:
        self.time = 0.0
        self._longest_gap = lease * _LONGEST_GAP
        self._time_to_renew = lease * _TIME_TO_RENEW
        self._last_renewal = -math.inf
        self._steady_since = math.inf

    def note_renewal(self, now: float) -> None:
        """Record a renewal that was committed, and made at the time `now`."""
        if not 0 <= now - self._last_renewal <= self._longest_gap:
            self._steady_since = now
        self._last_renewal = now
        is_steady = now - self._steady_since >= self._time_to_renew
        self.time = now + self._longest_gap if is_steady else 0.0
