"""Sizes in bytes, as people write them."""

import humanfriendly


def size(text: str) -> int:
    """As in 200GiB or 1.5TB."""
    try:
        return humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize:
        raise ValueError(f"{text!r} is not a size such as 200GiB") from None


def size_text(size: int) -> str:
    return humanfriendly.format_size(size, binary=True)
