"""A cost profile: what one model on one kind of GPU takes to prefill, load and decode."""

import tomllib
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ..errors import BadInput

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "profiles").glob("*.toml"))}
MAX_BYTES = 2**20  # of a profile or a config.json
SHORTEST_STEP_S = 1e-5

Step = Annotated[float, msgspec.Meta(ge=SHORTEST_STEP_S, le=1e3)]
Rate = Annotated[float, msgspec.Meta(ge=1, le=1e20)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**32)]


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The shipped files say what each number means. Most rates are one GPU's."""

    name: str
    gpus: Count
    layers: Count
    kv_bytes_per_token: Count
    kv_shards: Count
    gpu_bytes: Amount
    dense_bytes: Amount
    expert_bytes: Amount = 0.0
    link_bytes_per_s: Rate
    disk_bytes_per_s: Rate = 6e9
    cluster_bytes_per_s: Rate = 20e9
    packing: Annotated[float, msgspec.Meta(ge=1, le=100)] = 1.0
    prefill_step_s: Step
    prefill_batch_tokens: Annotated[int, msgspec.Meta(ge=64, le=2**32)] = 8192
    prefill_cached_s: Amount = 0.0
    flops_per_s: Rate
    flops_per_token: Rate
    flops_per_pair: Amount
    mixed_steps: bool = False
    decode_step_s: Step
    decode_request_s: Amount = 0.0
    hbm_bytes_per_s: Rate
    experts_read: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    decode_bytes_per_token: Amount


class Costs(NamedTuple):
    """A profile on `dp` ranks of `tp` GPUs. Experts are spread over all of them."""

    profile: Profile
    tp: int
    dp: int

    @property
    def copies(self) -> float:
        """How many of a DP rank's GPUs hold each byte of KV."""
        return self.tp / min(self.tp, self.profile.kv_shards)

    @property
    def gpu_bytes_per_token(self) -> float:
        return self.profile.kv_bytes_per_token * self.copies / self.tp

    @property
    def hbm_tokens(self) -> int:
        weights = self._weights(1)
        if (free := self.profile.gpu_bytes - weights) <= 0:
            raise BadInput(
                f"with --tp {self.tp} --dp {self.dp} the weights take {weights / 1e9:.0f} GB "
                f"of each GPU, which has {self.profile.gpu_bytes / 1e9:.0f}; use more GPUs"
            )
        return int(free / self.gpu_bytes_per_token)

    def prefill_s(self, new: int, cached: int) -> float:
        """A request's own share of its steps."""
        p = self.profile
        flops = new * (p.flops_per_token + p.flops_per_pair * (cached + new / 2))
        return cached * p.prefill_cached_s + flops / self.tp / p.flops_per_s

    def load_s(self, loaded: float, beside_s: float) -> float:
        """What a load adds to a computation that takes each layer as it arrives."""
        load = loaded * self.gpu_bytes_per_token / self.profile.link_bytes_per_s
        return max(0, load - beside_s) + min(beside_s, load) / self.profile.layers

    def fetch_s(self, disk: float, remote: float) -> float:
        """To bring tokens up from the lower tiers, into the pool."""
        p = self.profile
        return p.kv_bytes_per_token * (disk / p.disk_bytes_per_s + remote / p.cluster_bytes_per_s)

    def decode_s(self, requests: int, context: int) -> float:
        """One token for each request of a batch that holds `context` tokens in all."""
        p = self.profile
        kv = context * p.decode_bytes_per_token * self.copies / self.tp
        read = (self._weights(p.experts_read) + kv) / p.hbm_bytes_per_s
        return p.decode_step_s + requests * p.decode_request_s + read

    def _weights(self, experts: float) -> float:
        return (self.profile.dense_bytes + experts * self.profile.expert_bytes / self.dp) / self.tp


def read_small(path: Path) -> str:
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError("it holds more than 1 MiB")
    return data.decode("utf-8-sig")


def load_profile(name: str) -> Profile:
    """A shipped profile, or a TOML file like them."""
    try:
        return msgspec.convert(tomllib.loads(read_small(SHIPPED.get(name, Path(name)))), Profile)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(
            f"profile {name}: {error}; give {', '.join(SHIPPED)} or a TOML file"
        ) from None
