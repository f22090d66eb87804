"""Hit rules: which prefixes some spaces can restore together, and from which pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .space import Space, spans


class Rule(NamedTuple):
    space: Space
    span: int  # keys in a page
    window: int  # the last pages that a hit needs, or 0 for all

    def needed(self, length: int) -> slice:
        """The pages that a hit of `length` keys needs."""
        stop = length // self.span
        return slice(max(stop - self.window, 0) if self.window else 0, stop)


def rules_of(spaces: Sequence[Space], windows: Sequence[int] | None) -> list[Rule]:
    windows = windows or [space.window for space in spaces]
    return [Rule(*each) for each in zip(spaces, spans(spaces), windows, strict=True)]


def restorable(rules: list[Rule], found: Sequence[NDArray[Any]]) -> NDArray[np.bool_]:
    """A flag for each length in keys, from 0 to the longest that can be restored.

    found: for each rule, a number for each page, which is negative if the page is missing.
        Without a window it ends before the first that is.
    """
    pairs = [*zip(rules, found, strict=True)]
    flags = np.ones(min(len(pages) * rule.span for rule, pages in pairs) + 1, bool)
    for (_, span, window), pages in pairs:
        if window or span > 1:
            misses, ends = np.append(0, (pages < 0).cumsum()), np.arange(len(pages) + 1)
            whole = np.zeros(len(pages) * span + 1, bool)
            whole[::span] = misses == misses[np.maximum(ends - window, 0)]
            flags &= whole[: len(flags)]
    return flags[: len(flags) - int(flags[::-1].argmax())]
