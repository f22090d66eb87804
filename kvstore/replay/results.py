"""A replay's result, as it is printed and saved. Later releases must open it, so fields are only
ever added, with defaults. None means unknown, and is never written as zero."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..errors import BadInput

FORMAT, FILE, MAX_BYTES = 1, "result.json", 2**30

SOURCES = {
    "hbm": "from HBM",
    "dram": "from DRAM",
    "disk": "from disk",
    "remote": "from another node",
    "cached": "cached, tier unknown",
    "recompute": "recomputed",
    "unknown": "source unknown",
}
FAILURES = "timeout", "refused", "context_overflow", "server_error", "wrong_data"

Stage = Literal["primer", "warmup", "measured"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]


class Spread(Struct):
    p50: Amount | None = None
    p90: Amount | None = None
    p99: Amount | None = None


class Depth(Struct):
    mean: Amount
    max: Amount


class Record(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One request. Its phases add up to `e2e_s` where all are known."""

    session: str  # the trace's name
    play: Count  # which playing of a session, within the run
    agent: Count  # 0 is the main agent
    request: Count  # its place in the trace
    parent: Count | None  # the request whose reply it follows
    stage: Stage
    sent_s: Amount  # since the run began
    input_tokens: Count
    reusable_tokens: Count = 0  # what an endless cache would hit
    output_tokens: Count = 0
    tokens_from: dict[str, Count] = {}  # by SOURCES; empty if it failed
    ttft_s: Amount | None = None
    itl_s: Amount | None = None
    e2e_s: Amount | None = None
    queue_s: Amount | None = None
    load_s: Amount | None = None  # the part that prefill did not hide
    prefill_s: Amount | None = None
    decode_s: Amount | None = None
    failure: str | None = None  # one of FAILURES
    error: str | None = None

    def ended(self, e2e_s: float, output_tokens: int) -> None:
        """Call it once `ttft_s` is set."""
        self.e2e_s, self.output_tokens = e2e_s, output_tokens
        self.decode_s = e2e_s - (self.ttft_s or 0)
        if output_tokens > 1 and self.decode_s:
            self.itl_s = self.decode_s / (output_tokens - 1)


class Run(Struct, kw_only=True):
    """One setup at one concurrency. Figures are of the requests that were sent in the window, and
    tokens and times are of those that succeeded."""

    setup: str  # "no-pool", "host-cache", "pool", "pool+tiers", or a live server's label
    concurrency: Count
    timing: Literal["modelled", "measured"]
    pool_tokens: Count | None = None  # the DRAM that a modelled setup had, as the pool would use it
    pool_bytes: Count | None = None
    agents: Count | None = None  # lanes that had a session: 0 if the traces are only arrivals
    window_s: Amount = 0
    requests: Count = 0
    failures: dict[str, Count] = {}  # by FAILURES
    success_rate: Amount | None = None
    sessions: Amount = 0  # completed: each request counts as its share of its session
    input_tokens: Count = 0
    reusable_tokens: Count = 0  # what an endless cache would hit
    output_tokens: Count = 0
    # By SOURCES. hbm, dram and recompute are always there; those not None sum to input_tokens.
    tokens_from: dict[str, Count | None] = {}
    ttft_s: Spread = msgspec.field(default_factory=Spread)
    itl_s: Spread = msgspec.field(default_factory=Spread)
    e2e_s: Spread = msgspec.field(default_factory=Spread)
    interactivity: Amount | None = None  # tokens/s for one user: 1 / p90 ITL
    output_tokens_per_s: Amount | None = None  # rates count what was delivered within the window
    total_tokens_per_s: Amount | None = None
    output_tokens_per_gpu_s: Amount | None = None
    total_tokens_per_gpu_s: Amount | None = None
    cost_per_million_tokens: Amount | None = None
    cost_per_session: Amount | None = None
    queue_depth: Depth | None = None
    link_bytes: Count | None = None  # loaded into all GPUs
    gpu_busy: Amount | None = None
    client_lag_s: Spread | None = None  # live only: how late the replayer's own timers ran
    daemon_tokens: Count | None = None  # live only: loaded, by the daemon's count
    pages_verified: Count | None = None  # modelled only, warm-up included
    pages_wrong: Count | None = None
    limit: str | None = None  # the resource that runs out first, in words
    valid: bool = False  # an operating point: it has no problems
    problems: list[str] = []  # in words
    records: list[Record] = []  # of every stage; only saved runs have them

    def __post_init__(self) -> None:
        if (known := sum(n or 0 for n in self.tokens_from.values())) != self.input_tokens:
            raise ValueError(f"tokens_from sums to {known}, not input_tokens, {self.input_tokens}")

    @property
    def measured(self) -> list[Record]:
        return [record for record in self.records if record.stage == "measured"]


class Targets(Struct, kw_only=True):
    """What a level must meet to be an operating point."""

    success_rate: Amount = 0.85
    gpu_busy: Amount = 0.60
    ttft_p90_s: Amount | None = None
    interactivity: Amount | None = None


class Rates(Struct, kw_only=True):
    """Money an hour."""

    host: Amount | None = None  # the whole node, without its GPUs
    gpu: Amount | None = None  # each
    storage: Amount | None = None


class Modelled(Struct, kw_only=True):
    profile: dict[str, bool | str | int | float]  # the whole TOML file
    nodes: Count = 1  # each has `dp` ranks, a pool and maybe a disk
    tp: Count = 1
    dp: Count = 1
    routing: str = "affinity"
    hbm_tokens: Count = 0  # of each DP rank
    pool_tokens: list[Count] = []  # `runs` has the largest
    restart_at_s: Amount | None = None  # in the window
    restart_s: Amount = 0
    eviction: str = "density"
    hints: bool = True  # the pool hears how each request ended
    disk_tokens: Count = 0
    cluster_tokens: Count = 0


class Live(Struct, kw_only=True):
    url: str  # with no credentials
    model: str
    engine: str | None = None  # the model's owner in /v1/models, where engines give their name
    timeout_s: Amount = 0
    vocabulary: Count = 0
    marker: str | None = None  # None is a random one
    pool_bytes: Count | None = None
    hbm_tokens: Count | None = None  # of each DP rank, as its metrics give it


class Scenario(Struct, kw_only=True):
    """Everything that decides a result. It has `modelled` or `live`."""

    workload: str = "generated"  # or "traces"
    traces: Count = 0
    traces_digest: str = ""  # of their contents
    seed: Count = 0
    concurrency: list[Count] = []
    duration_s: Amount | None = None  # None: each session was played once, whole
    warmup_requests: Count = 10
    max_context: Count | None = None
    session_idle_s: Amount = 300
    system_idle_s: Amount = 10
    scale: Amount = 1
    gpus: Count | None = None
    node_gpus: Count | None = None
    dram_share_bytes: Count | None = None  # of the node's DRAM, by the GPUs used
    targets: Targets = msgspec.field(default_factory=Targets)
    rates: Rates = msgspec.field(default_factory=Rates)
    modelled: Modelled | None = None
    live: Live | None = None


class Result(Struct, kw_only=True):
    format: int = FORMAT
    version: str = ""  # of kvstore
    answer: list[str] = []  # the headline, in sentences
    stopped: str | None = None  # why the ladder ended early
    scenario: Scenario
    runs: list[Run]  # one for each concurrency and setup
    validation: list[Run] = []  # the short rung at concurrency 1
    curve: list[Run] = []  # the pool at each concurrency and size, if several sizes were given
    smallest_pool_bytes: dict[int, Count | None] = {}  # by concurrency: the least that will do
    features: list[Run] = []  # the pool with one feature off, which `setup` names


class _Header(Struct):
    format: int


def save(result: Result, folder: Path) -> Path:
    """An earlier result there is replaced in one step."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{FILE}.part"
    draft.write_bytes(msgspec.json.encode(result) + b"\n")
    return draft.replace(folder / FILE)


def load(path: Path) -> Result:
    """A folder that `save` wrote, its file, or the output of `kvstore replay --json`."""
    file = path / FILE if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
        if len(data) > MAX_BYTES:
            raise ValueError("it holds more than 1 GiB")
        if (number := msgspec.json.decode(data, type=_Header).format) == FORMAT:
            return msgspec.json.decode(data, type=Result)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{file}: {error}; give a folder from `kvstore replay --out`") from None
    raise BadInput(f"{file} has format {number}, but this kvstore reads {FORMAT}; upgrade it")
