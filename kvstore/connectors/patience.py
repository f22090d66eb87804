"""How long a request waits for lower tiers: for less time than computing what they bring."""

import time
from collections.abc import Sequence
from math import gcd

import numpy as np
from numpy.typing import NDArray

from ..client import Client, poll_s
from ..hit import Hit
from ..keys import KeysLike
from ..protocol import SEARCHING, Ranges
from ..space import Space

SEARCH_SHARE = 0.25  # of that time, while it is not known that a tier has anything


class Patience:
    """One request's. It waits once. `rate` is the tokens that the engine prefills in a second."""

    def __init__(self, spaces: Sequence[Space], rate: float) -> None:
        self._key_s = gcd(*(space.page_size for space in spaces)) / rate
        self.began, self.waiting = time.monotonic(), True
        self.tiers: Ranges = {}

    def lasts(self, hit: Hit, missing: int, computed: int = 0) -> bool:
        """hit: the latest, which lacks `missing` keys. The engine has the first `computed`."""
        if self.waiting:
            self.tiers |= hit.tiers
            gain: float = SEARCH_SHARE * missing
            if hit.coming != SEARCHING:
                gain = hit.coming and sum(
                    max(stop - max(start, computed), 0) for start, stop in hit.tiers.values()
                )
            self.waiting = time.monotonic() - self.began < gain * self._key_s
        return self.waiting


def patient_lookup(
    client: Client,
    rate: float,
    spaces: Sequence[Space],
    keys: KeysLike,
    request_id: str,
    windows: list[int],
) -> NDArray[np.intp]:
    """`Client.lookup`, for a thread that may wait."""
    patience = Patience(spaces, rate)
    while True:
        hit, lengths = client.match_all(spaces, keys, request_id, windows, lease=False)
        if not patience.lasts(hit, len(keys) - int(lengths.max(initial=0))):
            return lengths
        time.sleep(poll_s(time.monotonic() - patience.began))
