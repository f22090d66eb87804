"""Block ids for prompts whose tokens are never seen, only counted."""

from array import array
from itertools import accumulate
from typing import NamedTuple

from ..replay.formats import MAX_TOKENS
from .journal import BLOCK

BYTES_PER_TOKEN = 4
STEP = BLOCK * BYTES_PER_TOKEN
PREFIX_BYTES = 200  # the memory that a prefix takes


class Named(NamedTuple):
    tokens: int
    ids: "array[int]"
    end: int  # stands for the whole prompt


class Blocks:
    """A session's prefixes, cut every STEP bytes and after each part. Where a prompt ended, the
    server's count gives a prefix's tokens; between such places they are spread by bytes.

    Ids count up from 1, so they tell nothing of the text. The hashes never leave memory."""

    def __init__(self) -> None:
        self._prefixes: dict[int, tuple[int, array[int]]] = {}  # tokens, and a prompt's ids
        self._next = 1
        self.memory = 0

    def name(self, seed: int, parts: list[bytes], tokens: int | None, cached: int | None) -> Named:
        """`seed` is a model's hash, or the `end` of a prompt that the parts continue."""
        steps = [part[at : at + STEP] for part in parts for at in range(0, len(part), STEP)]
        keys = list(accumulate(steps, lambda key, step: hash((key, step)), initial=seed))
        sizes = list(accumulate(map(len, steps), initial=0))
        known = next((i for i in reversed(range(len(keys))) if keys[i] in self._prefixes), 0)
        shared, earlier = self._prefixes.get(keys[known], (0, array("I")))
        fresh = sizes[-1] - sizes[known]
        if tokens is None:
            tokens = min(shared + -(-fresh // BYTES_PER_TOKEN), MAX_TOKENS)
        elif fresh and tokens <= shared:  # the estimate was high, or the server dropped a part
            shared = cached or tokens * sizes[known] // sizes[-1]
        shared = min(max(shared, cached or 0), tokens)  # the server's own hit is a lower bound

        ids = earlier[: shared // BLOCK]
        shared = min(shared, (len(ids) + 1) * BLOCK - 1)
        new = range(self._next, self._next + tokens // BLOCK - len(ids))
        ids.extend(new)
        self._next = new.stop
        for key, size in zip(keys[known + 1 :], sizes[known + 1 :], strict=True):
            self._prefixes[key] = shared + (tokens - shared) * (size - sizes[known]) // fresh, ids
        self._prefixes[keys[-1]] = tokens, ids
        self.memory += PREFIX_BYTES * (len(keys) - known) + ids.itemsize * len(ids)
        return Named(tokens, ids, keys[-1])
