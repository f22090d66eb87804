import pytest

from bench.network import loopback_only

from .mooncake import Mooncake


@pytest.fixture(scope="session", autouse=True)
def network():
    with loopback_only():
        yield


@pytest.fixture
def mooncake(request):
    with Mooncake(*getattr(request, "param", ())) as mooncake:
        yield mooncake
