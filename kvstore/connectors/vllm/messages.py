"""What the scheduler's connector and the workers' tell each other, through vLLM."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ...keys import KeysLike
from ...space import Space


@dataclass
class Hello(KVConnectorHandshakeMetadata):
    pool: str
    facts: str
    spaces: list[Space]


class LoadJob(NamedTuple):
    number: int
    request: str
    ticket: bytes
    blocks: dict[int, list[int]]  # for each group, where the hit's last pages go


class Pages(NamedTuple):
    group: int
    keys: KeysLike
    blocks: list[int]
    parent: bytes | None


class SaveJob(NamedTuple):
    number: int
    pages: list[Pages]


@dataclass
class Step(KVConnectorMetadata):
    namespace: str
    loads: list[LoadJob] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)
    exchanges: list[int] = field(default_factory=list)  # split loads whose shares have all landed
    drain: bool = False  # earlier saves no longer hold their blocks: finish them first


@dataclass
class Done(KVConnectorWorkerMetadata):
    jobs: list[int]  # once for each worker
    landed: list[int]  # likewise, loads that have read all they read from the pool

    def aggregate(self, other: "Done") -> "Done":
        return Done(self.jobs + other.jobs, self.landed + other.landed)
