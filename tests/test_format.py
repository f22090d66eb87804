"""Pools that released versions wrote. These bytes must open in every later release."""

import numpy as np

from kvstore import Cache

FORMAT_1 = {
    "pool": b'{"format":1,"id":"e125e15fedac6aa8b51d17663b94e6a6","capacity":128,"max_pages":2,'
    b'"part_bytes":68719476736}',
    "spaces": b'[{"namespace":"m@1","page_bytes":32,"page_size":1,"window":0,'
    b'"layout":"de7d779fac06b70c79a4c019265a20c09c359cf3ee7b7b1f1c6fa1237fa256c1"}]',
    "records": bytes.fromhex("""
        6669727374000000000000000000000000000000000000000000000000000000
        00000000000000004000000055e2db900000000000000000ffffffff00000500
        7365636f6e640000000000000000000000000000000000000000000000000000
        4000000000000000400000000bf103018bfefd8b840400000000000000000600"""),
    "arena": bytes.fromhex("0000010002000000000000000000000007").ljust(64, b"\0")
    + bytes.fromhex("0300040005000000000000000000000009").ljust(64, b"\0"),
}


def test_format_1_opens_whole(node):
    node.path.mkdir(0o700)
    for name, data in FORMAT_1.items():
        (node.path / f"kvstore.{name}").write_bytes(data)
    layer = np.zeros((2, 3), np.uint16), np.zeros((2, 1), np.uint8)
    with Cache({"l0": layer}, "m@1", node.start(128).path, shard=(0, 2)) as cache:
        cache.load(cache.match([b"first", b"second"]), [0, 1]).wait()
    assert [piece.tolist() for piece in layer] == [[[0, 1, 2], [3, 4, 5]], [[7], [9]]]
