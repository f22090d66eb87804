"""Prompts of synthetic token ids, ready to send. A block id picks a slice of a seeded corpus."""

import zlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .session import Play
from .traces import Request

FIRST_ID = 100  # lower ids are often special tokens
CORPUS, MARKER = 2**20, 8  # tokens
MIX = np.uint64(0x9E3779B97F4A7C15)


class Prompts:
    def __init__(self, seed: int, vocabulary: int) -> None:
        self._count, self._width = vocabulary - FIRST_ID, len(str(vocabulary - 1)) + 1
        texts = [f"{token},".rjust(self._width) for token in range(FIRST_ID, vocabulary)]
        self._texts = np.array(texts, f"S{self._width}")
        self._ids = np.random.default_rng(seed).integers(self._count, size=CORPUS)
        self._corpus = self._texts[self._ids]

    def json(self, play: Play, request: Request, marker: int) -> bytes:
        """A JSON list of exactly `input_tokens` ids. Its first few depend on `marker` and play."""
        size, place = play.trace.block_size, play.places[request]
        if len(self._corpus) < CORPUS + max(size, MARKER):
            self._corpus = np.resize(self._corpus[:CORPUS], CORPUS + max(size, MARKER))
        # What follows the last full block is filler, which no other request shares.
        filler = np.arange(-(-request.input_tokens // size) - len(request.blocks))
        names = np.concatenate([request.blocks, filler + ((place + 1) << 32)]).astype(np.uint64)
        names = (names + np.uint64(zlib.crc32(play.trace.name.encode()))) * MIX
        starts = ((names ^ names >> np.uint64(32)) * MIX >> np.uint64(32)).astype(int) % CORPUS
        tokens = sliding_window_view(self._corpus, size)[starts].ravel()[: request.input_tokens]
        head = np.arange(min(MARKER, len(tokens)))
        ids = self._ids[(starts[head // size] + head % size) % CORPUS]
        shift = np.random.default_rng([marker, play.number]).integers(self._count, size=MARKER)
        tokens[head] = self._texts[(ids + shift[head]) % self._count]
        return b"".join([b"[", tokens.view(np.uint8)[:-1].data, b"]"])
