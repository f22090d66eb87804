"""One request: its keys, and which of its blocks are ready to be saved."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..patience import Patience
from .groups import Group
from .messages import Pages

NEVER = 2**62


class Units(NamedTuple):
    """In tokens."""

    hit: int  # a hit ends on a multiple of this
    hash: int  # vLLM has a hash for each of these
    key: int  # and a lookup has a key for each of these


@dataclass(slots=True)
class Progress:
    request: Any
    units: Units
    salt: bytes | None = None  # its adapter's
    local: int | None = None  # tokens found in HBM by a lookup that is not yet acted on
    saved: int = 0  # tokens
    due: int = NEVER  # the number of hashes at which there is more to save
    tokens_from: dict[str, int] | None = None
    patience: Patience | None = None

    def whole(self, tokens: int) -> int:
        """The longest prefix of those tokens that has its hashes and may end a hit."""
        tokens = min(tokens, len(self.request.block_hashes) * self.units.hash)
        return tokens - tokens % self.units.hit

    def keys(self, start: int, stop: int, page: int = 0) -> NDArray[np.uint8]:
        """The keys of the pages between two tokens. By default, those of a lookup."""
        each = self.units.hash
        step = (page or self.units.key) // each
        chosen = self.request.block_hashes[start // each + step - 1 : stop // each : step]
        width = len(chosen[0]) if chosen else 1
        keys = np.frombuffer(b"".join(chosen), np.uint8).reshape(-1, width)
        return keys ^ np.frombuffer(self.salt[:width], np.uint8) if self.salt else keys

    def brought(self, start: int, stop: int) -> dict[str, int]:
        """How many of the tokens between these two each lower tier brought up for it."""
        each, tiers = self.units.key, self.patience.tiers if self.patience else {}
        counts = {t: min(b * each, stop) - max(a * each, start) for t, (a, b) in tiers.items()}
        return {tier: tokens for tier, tokens in counts.items() if tokens > 0}

    def save_from(self, tokens: int) -> None:
        self.saved = self.whole(tokens)
        self.due = (self.saved + self.units.hit) // self.units.hash

    def filled(self, groups: list[Group], scheduled: int, block_state: Any) -> list[Pages]:
        """The attention blocks that will be full after this step, and are not yet saved."""
        start, stop = self.saved, self.whole(self.request.num_computed_tokens + scheduled)
        if stop <= start:
            return []
        self.save_from(stop)
        tables, pages = block_state.get_block_ids(self.request.request_id), []
        for group in groups:
            size, first = group.tokens, start // group.tokens
            keys, blocks = self.keys(start, stop, size), tables[group.id][first : stop // size]
            if not group.window:
                parent = self.keys(start - size, start, size).tobytes() if start else None
                pages.append(Pages(group.id, keys, blocks, parent))
            elif not group.mamba:  # only blocks that still exist, and that some hit could need
                to_end = -np.arange(first + 1, first + 1 + len(blocks)) % (self.units.hit // size)
                kept = np.flatnonzero((to_end < group.window) & (np.array(blocks) != 0))
                if len(kept):
                    pages.append(Pages(group.id, keys[kept], [blocks[i] for i in kept], None))
        return pages

    def states(self, offers: Iterable[tuple[int, int, int]]) -> list[Pages]:
        """Mamba's block table does not say which state a block holds, but these offers do."""
        return [
            Pages(group, self.keys(tokens - self.units.key, tokens), [block], None)
            for group, block, tokens in offers
            if tokens == self.whole(tokens)
        ]

    def last_states(self, mambas: list[int], block_pool: Any) -> list[Pages]:
        """vLLM keeps one state from a request's generated tokens as it frees it, with no offer."""
        block_hash = self.request.block_hashes[self.saved // self.units.hash - 1]
        found = zip(mambas, block_pool.get_cached_block(block_hash, mambas) or (), strict=False)
        return self.states((group, block.block_id, self.saved) for group, block in found)
