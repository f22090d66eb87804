"""The options of `kvstore replay`, and the scenario that they describe."""

import os
from collections.abc import Callable
from math import isnan
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click
import msgspec
from click import Choice, IntRange, Option, UsageError

from ..pool.eviction import POLICIES
from ..sizes import size
from .profile import SHIPPED, Costs, load_profile
from .prompts import FIRST_ID
from .results import Live, Modelled, Rates, Scenario, Targets

HOUR, WEEK, NODE_DRAM, MAX_TOKENS = 3600.0, 604800.0, 2**40, 10**12
T = TypeVar("T")
Given = dict[str, Any]


class Number(click.FloatRange):
    """FloatRange lets NaN through."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        if isnan(number := float(super().convert(value, param, ctx))):
            self.fail(f"{value} is not a number", param, ctx)
        return number


def _list(item: Callable[[str], T], example: str) -> Callable[[str], list[T]]:
    def parse(text: str) -> list[T]:
        try:
            return list(dict.fromkeys(item(part.strip()) for part in text.split(",")))
        except click.BadParameter as error:
            raise ValueError(f"{error.message} Give a list such as {example}") from None

    return parse


def _option(name: str, kind: Any, text: str, default: Any = None, metavar: Any = None) -> Option:
    given = {} if default is None else {"default": default, "show_default": True}
    if kind is bool:
        return Option([name], is_flag=True, help=text)
    return Option([name], type=kind, help=text, metavar=metavar, **given)


SECONDS, SHARE, MONEY = Number(0, WEEK), Number(0, 1), Number(0, 1e9)
POSITIVE, GPUS = Number(0, WEEK, min_open=True), IntRange(1, 1024)
COMMON = [
    _option("--concurrency", _list(IntRange(1, 4096), "8,32"), "Live sessions.", "16", "N[,N...]"),
    _option("--duration", float, "The measured window.  [default: 3600]", None, "SECONDS"),
    _option("--whole", bool, "Play each session once, with no warm-up or window."),
    _option("--seed", IntRange(0, 2**63 - 1), "Decides every random choice.", 0),
    _option("--warmup", IntRange(0, 1000), "Requests a lane before the window.", 10),
    _option("--max-context", IntRange(1, MAX_TOKENS), "Drop longer requests, such as 256000."),
    _option("--session-idle", SECONDS, "The longest that a session is idle, in seconds.", 300),
    _option("--system-idle", SECONDS, "The longest that all are idle, in seconds.", 10),
    _option("--scale", Number(1e-6, 1), "Shrinks prompts, outputs and pauses.", 1),
    _option("--ttft-target", POSITIVE, "The most p90 TTFT, in seconds."),
    _option("--interactivity-target", POSITIVE, "The least p90 tokens/s for one user."),
    _option("--min-success", SHARE, "The least share of requests that succeed.", 0.85),
    _option("--min-gpu-busy", SHARE, "The least share of time that GPUs work.", 0.6),
    _option("--host-rate", MONEY, "Cost an hour of the node, without its GPUs."),
    _option("--gpu-rate", MONEY, "Cost an hour of one GPU."),
    _option("--storage-rate", MONEY, "Cost an hour of the node's storage."),
    _option("--node-gpus", GPUS, "All of the node's GPUs, if the engine uses only some."),
    _option("--node-dram", size, "Its DRAM for KV, shared out by GPU.", None, "SIZE"),
    _option("--out", click.Path(file_okay=False, path_type=Path), "Save results and a report."),
]
MODELLED = [
    _option("--profile", str, f"Costs: {', '.join(SHIPPED)} or a TOML file.", "dsa"),
    _option("--tp", GPUS, "GPUs in a DP rank.  [default: the profile's GPUs / DP]"),
    _option("--dp", GPUS, "DP ranks.", 1),
    _option("--routing", Choice(["affinity", "round-robin"]), "Among all ranks.", "affinity"),
    _option("--hbm-tokens", IntRange(0, MAX_TOKENS), "HBM for KV, in each DP rank."),
    _option("--hbm-size", size, "The same in bytes, on each GPU.", None, "SIZE"),
    _option(
        "--pool-tokens",
        _list(IntRange(1, MAX_TOKENS), "4000000,8000000"),
        "The pool's size. Several give the DRAM curve.",
        metavar="N[,N...]",
    ),
    _option(
        "--pool-size", _list(size, ""), "The same in bytes.  [default: 1TiB]", None, "SIZE[,...]"
    ),
    _option("--eviction", Choice(POLICIES), "The pool's policy.", POLICIES[0]),
    Option(["--hints/--no-hints"], default=True, help="Tell the pool how each request ended."),
    _option("--nodes", IntRange(1, 16), "Such nodes, behind one router.", 1),
    _option("--disk-size", size, "Add a setup with a disk tier on each node.", None, "SIZE"),
    _option("--cluster-size", size, "Or with a tier that nodes share, or both.", None, "SIZE"),
    _option("--host-cache", bool, "Add a setup: the same DRAM as a cache in each rank."),
    _option("--features", bool, "Also run the pool without each of its features."),
    _option("--restart-at", SECONDS, "Restart the engine this many seconds into the window."),
    _option("--restart-for", SECONDS, "The seconds that a restart takes.", 0),
]
LIVE = [
    _option("--url", str, "Replay against this OpenAI-compatible server.", None, "URL"),
    _option("--model", str, "The model to ask for.  [default: the server's first]"),
    _option("--label", str, "The setup's name, such as pool or no-pool.", "live"),
    _option("--gpus", GPUS, "The server's GPUs, for rates and costs."),
    _option("--pool", str, "Its pool, to read the daemon's counters.", None, "DIR"),
    _option("--timeout", POSITIVE, "Seconds for a whole reply.", 1800),
    _option("--api-key-env", str, "The variable with the API key.", "OPENAI_API_KEY", "NAME"),
    _option("--vocabulary", IntRange(FIRST_ID + 16, 2**20), "Token ids stay below this.", 500),
    _option("--marker", str, "Runs with one marker send the same prompts.  [default: random]"),
]


def scenario(given: Given) -> Scenario:
    """All but what only the traces tell."""
    live, source = given["url"] is not None, click.get_current_context().get_parameter_source
    for option in MODELLED if live else LIVE:
        if source(option.name or "") is click.core.ParameterSource.COMMANDLINE:
            raise UsageError(f"{option.opts[0]} {'does not go with' if live else 'needs'} --url")
    duration = given["duration"]
    if duration is not None and (given["whole"] or not 0 < duration <= WEEK):
        raise UsageError("--duration must be above 0, at most a week, and without --whole")
    made = Scenario(
        seed=given["seed"],
        concurrency=given["concurrency"],
        duration_s=None if given["whole"] else duration or HOUR,
        warmup_requests=given["warmup"],
        max_context=given["max_context"],
        session_idle_s=given["session_idle"],
        system_idle_s=given["system_idle"],
        scale=given["scale"],
        targets=Targets(
            success_rate=given["min_success"],
            gpu_busy=given["min_gpu_busy"],
            ttft_p90_s=given["ttft_target"],
            interactivity=given["interactivity_target"],
        ),
        rates=Rates(host=given["host_rate"], gpu=given["gpu_rate"], storage=given["storage_rate"]),
    )
    (_add_live if live else _add_modelled)(made, given)
    return made


def api_key(given: Given) -> str:
    key = os.environ.get(given["api_key_env"], "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"the API key in {given['api_key_env']} is not printable ASCII")
    return key


def _add_gpus(made: Scenario, given: Given, used: int | None, usual: int = 0) -> None:
    made.gpus, made.node_gpus = used, given["node_gpus"] or (used and max(used, usual))
    if used and made.node_gpus:
        if used > made.node_gpus:
            raise UsageError(f"the engine uses {used} GPUs, but --node-gpus is {made.node_gpus}")
        if (dram := given["node_dram"]) is not None:
            made.dram_share_bytes = min(dram, 2**62) * used // made.node_gpus
    elif given["node_gpus"] or given["node_dram"]:
        raise UsageError("with --url, --node-gpus and --node-dram need --gpus")


def _add_live(made: Scenario, given: Given) -> None:
    try:
        url = urlsplit(given["url"])
        plain = (
            url.hostname
            and url.port != 0
            and url.netloc[-1] != ":"
            and not ("@" in url.netloc or url.query)
        )
    except ValueError:
        plain = False
    if not plain or url.scheme not in ("http", "https"):  # it may hold a secret, so is not shown
        raise UsageError(
            "--url must look like http://127.0.0.1:8000, with no password or query; "
            f"put an API key in {given['api_key_env']}"
        )
    if not (given["label"].isprintable() and 0 < len(given["label"]) <= 64):
        raise UsageError(f"--label must be 1 to 64 printable characters, not {given['label']!r}")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    made.live = Live(
        url=f"{url.scheme}://{url.netloc}{path}",
        model=given["model"] or "",
        timeout_s=given["timeout"],
        vocabulary=given["vocabulary"],
        marker=given["marker"],
    )
    _add_gpus(made, given, given["gpus"])


def _add_modelled(made: Scenario, given: Given) -> None:
    for pair in ("hbm_tokens", "hbm_size"), ("pool_tokens", "pool_size"):
        if None not in map(given.get, pair):
            raise UsageError(f"give --{' or --'.join(pair).replace('_', '-')}, not both")
    if (given["restart_at"] or 0) >= (made.duration_s or WEEK):
        raise UsageError(f"--restart-at {given['restart_at']:g} is not within the window")
    profile, dp = load_profile(given["profile"]), given["dp"]
    costs = Costs(profile, given["tp"] or max(1, profile.gpus // dp), dp)
    dram = NODE_DRAM if given["node_dram"] is None else given["node_dram"]
    _add_gpus(made, given | {"node_dram": dram}, costs.tp * dp, profile.gpus)
    made.gpus = costs.tp * dp * given["nodes"]

    def tokens(size: int | None) -> int:
        return min((size or 0) // profile.kv_bytes_per_token, MAX_TOKENS)

    for tier in "disk", "cluster":
        if (room := given[f"{tier}_size"]) and not tokens(room):
            raise UsageError(f"--{tier}-size {room} cannot hold a token; give a size such as 2TiB")
    pool = given["pool_tokens"] or map(tokens, given["pool_size"] or [made.dram_share_bytes])
    if given["pool_size"] or given["pool_tokens"]:
        made.dram_share_bytes = None
    if (hbm := given["hbm_tokens"]) is None and given["hbm_size"] is not None:
        hbm = int(min(given["hbm_size"], 2**50) / costs.gpu_bytes_per_token)
    made.modelled = Modelled(
        profile=msgspec.to_builtins(profile),
        nodes=given["nodes"],
        tp=costs.tp,
        dp=dp,
        routing=given["routing"],
        hbm_tokens=costs.hbm_tokens if hbm is None else hbm,
        pool_tokens=sorted(set(pool)),
        restart_at_s=given["restart_at"],
        restart_s=given["restart_for"],
        eviction=given["eviction"],
        hints=given["hints"],
        disk_tokens=tokens(given["disk_size"]),
        cluster_tokens=tokens(given["cluster_size"]),
    )
