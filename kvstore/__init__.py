"""One DRAM pool a node for the KV cache of LLM servers."""

from .client import Client
from .errors import BadInput, Error, Unavailable
from .hit import Hit
from .keys import page_keys
from .space import Space
from .transfer.cache import Cache
from .transfer.operations import Load, Store

__all__ = [
    "BadInput",
    "Cache",
    "Client",
    "Error",
    "Hit",
    "Load",
    "Space",
    "Store",
    "Unavailable",
    "page_keys",
]
