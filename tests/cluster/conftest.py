import pytest

from bench.network import loopback_only

from .mooncake import Mooncake


@pytest.fixture(scope="session", autouse=True)
def network():
    with loopback_only():
        yield


@pytest.fixture
def mooncake():
    """A master that soon notices a dead peer."""
    with Mooncake("--client_ttl=3", "--default_kv_lease_ttl=2000") as mooncake:
        yield mooncake
