"""A cost profile: what one model on one node takes to prefill, load and decode."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec

from ..errors import BadInput

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "profiles").glob("*.toml"))}

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Count = Annotated[int, msgspec.Meta(gt=0)]


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The shipped files say what each number means. Rates and sizes are one rank's."""

    name: str
    layers: Count
    hbm_tokens: Count
    pool_bytes_per_token: Count
    rank_bytes_per_token: Count
    link_bytes_per_s: Positive
    step_s: Positive
    flops_per_s: Positive
    flops_per_token: Positive
    flops_per_pair: Amount
    hbm_bytes_per_s: Positive
    decode_weight_bytes: Amount
    decode_bytes_per_token: Amount

    def prefill_s(self, new: int, cached: int, loaded: int) -> float:
        """`loaded` of the `cached` tokens come from the pool, each layer before it is computed."""
        flops = new * (self.flops_per_token + self.flops_per_pair * (cached + new / 2))
        compute = self.step_s + flops / self.flops_per_s
        load = loaded * self.rank_bytes_per_token / self.link_bytes_per_s
        return max(compute, load) + min(compute, load) / self.layers

    def decode_step_s(self, context: int) -> float:
        """One token for each request of a batch that holds `context` tokens in all."""
        read = self.decode_weight_bytes + context * self.decode_bytes_per_token
        return self.step_s + read / self.hbm_bytes_per_s


def load_profile(name: str) -> Profile:
    """A shipped profile, or a TOML file like them."""
    try:
        text = SHIPPED.get(name, Path(name)).read_text("utf-8-sig")
        return msgspec.convert(tomllib.loads(text), Profile)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"profile {name}: {error}; give {', '.join(SHIPPED)} or a TOML file"
        ) from None
