"""Any file is read as traces that make sense, or refused with `BadInput`."""

import gzip
import json
from contextlib import suppress

from kvstore import BadInput
from kvstore.replay.reading import read
from kvstore.replay.traces import summarize

from ..support import call, marker, weka

WEKA = weka(call(0, [1]), marker(9, call(0, [1, 2]), duration_ms=900), call(10, [1, 3], extra=5))
MOONCAKE = {"timestamp": 5, "input_length": 600, "output_length": 1, "hash_ids": [7, 2**64]}
NAMES = {"model": "m", "stop": "end_turn"}
JOURNAL = [
    {"journal": 1, "thread": t % 2, "subagent": t == 1, "call": call(t, [t]) | NAMES}
    for t in range(3)
]
FILES = [WEKA], [WEKA] * 2, [MOONCAKE] * 2, JOURNAL
TEXTS = ["".join(f"{json.dumps(line)}\n" for line in lines) for lines in FILES]
SEEDS = [*map(str.encode, TEXTS), TEXTS[0].encode("utf-16"), gzip.compress(TEXTS[2].encode())]


def target(folder):
    path = folder / "trace.json"

    def test(data):
        path.write_bytes(data)
        with suppress(BadInput):
            totals = summarize(read([(path, len(data) % 2 == 0)]))
            assert 0 <= totals["ideal_hit_tokens"] <= totals["input_tokens"]
            json.dumps(totals, allow_nan=False)

    return test
