import struct
from hashlib import sha256

import numpy as np
import pytest
import torch

from kvstore import BadInput, page_keys


def test_keys_chain_over_full_pages():
    first = sha256(struct.pack("<2I", 7, 2**32 - 1)).digest()
    second = sha256(first + bytes(8)).digest()
    tokens = [7, 2**32 - 1, 0, 0, 5]
    for given in tokens, np.array(tokens), torch.tensor(tokens):
        assert list(map(bytes, page_keys(given, page_size=2))) == [first, second]
    assert bytes(page_keys(tokens[2:], 2, parent=page_keys(tokens, 2)[0])) == second
    assert page_keys([], 2).shape == page_keys([1], 2).shape == (0, 32)


@pytest.mark.parametrize(
    ("tokens", "size", "cause"),
    [([-1], 1, "token id -1"), ([2**32], 1, "token id"), ([[1]], 1, "flat"), ([1], 0, "page_size")],
)
def test_bad_tokens_are_refused(tokens, size, cause):
    with pytest.raises(BadInput, match=cause):
        page_keys(tokens, size)
