import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch

from kvstore import Client

from .support import Node

# A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in [name for name in os.environ if name.startswith("KVSTORE_")]:
    del os.environ[name]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


def _node():
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-test-") as folder:
        node = Node(Path(folder) / "pool")
        yield node
        node.close()


@pytest.fixture
def node():
    """A place for a pool, with no daemon yet."""
    yield from _node()


@pytest.fixture
def second():
    """Another node."""
    yield from _node()


@pytest.fixture(scope="class")
def class_node():
    yield from _node()


@pytest.fixture(scope="session")
def running():
    for node in _node():
        yield node.start("256MiB")


@pytest.fixture
def pool(running):
    """The path of an empty pool, whose daemon the tests share."""
    with Client(running.path, timeout=20) as client:
        client.flush()
    return running.path


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
