"""The pages of real models, by the bytes of their pieces."""

import re
from typing import NamedTuple

SHORT, LONG, MILLION = 4096, 141_824, 2**20  # tokens


class Group(NamedTuple):
    """Layers that share slots. With `window`, a hit needs only its last page."""

    layers: dict[int, tuple[int, ...]]
    window: bool = False

    @property
    def pieces(self) -> list[int]:
        return [piece for layer in self.layers.values() for piece in layer]

    def pages(self, keys: int) -> int:
        return 1 if self.window else keys


class Shape(NamedTuple):
    name: str
    page_size: int
    groups: list[Group]
    bf16: bool = False

    def bytes(self, pages: int) -> int:
        return sum(group.pages(pages) * sum(group.pieces) for group in self.groups)

    def shrunk(self, piece: int) -> "Shape":
        """The same keys and spaces with small pages, for timing the daemon and not the copy."""
        return self._replace(groups=[Group({0: (piece,)}, group.window) for group in self.groups])


class Case(NamedTuple):
    shape: Shape
    pages: int

    @classmethod
    def of(cls, shape: Shape, tokens: int) -> "Case":
        return cls(shape, -(-tokens // shape.page_size))

    @property
    def tokens(self) -> int:
        return self.pages * self.shape.page_size

    @property
    def bytes(self) -> int:
        return self.shape.bytes(self.pages)

    def __str__(self) -> str:
        return f"{self.shape.name}, {self.tokens:,} tokens"


def _uniform(name: str, page_size: int, depth: int, *pieces: int, bf16: bool = True) -> Shape:
    return Shape(name, page_size, [Group(dict.fromkeys(range(depth), pieces))], bf16)


_V4 = [  # layers compressed 4 times, with an indexer, alternate with those compressed 128 times
    Group({i: (37_440, 8448) if i % 2 else (1728,) for i in range(61)}),
    Group({i: (149_760, 65_536, 16_384) if i % 2 else (149_760,) for i in range(61)}, window=True),
]
MODELS = [
    _uniform("mla", 64, 61, 73_728),
    _uniform("dsa", 64, 61, 41_984, 8448, bf16=False),
    Shape("v4", 256, _V4),
    _uniform("gqa16", 16, 80, 4096, 4096),
    _uniform("gqa64", 64, 80, 16_384, 16_384),
]
FUSED = _uniform("gqa16-fused", 16, 80, 8192)  # K and V in one tensor, as vLLM has them
SHAPES = {each.name: each for each in [*MODELS, FUSED]}


def shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if not re.fullmatch(r"[1-9]\d{0,2}x[1-9]\d*(\+[1-9]\d*)*", text):
        raise ValueError(
            f"{text!r} is neither one of {', '.join(SHAPES)}, nor up to 999 layers and the bytes "
            "of their pieces in a 64-token page, such as 61x41984+8448"
        )
    return _uniform(text, 64, *map(int, re.split("[x+]", text)), bf16=False)
