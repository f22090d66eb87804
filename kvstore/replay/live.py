"""One run against an OpenAI-compatible server, on the wall clock."""

import asyncio
import itertools
import secrets
import zlib
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from statistics import fmean

import aiohttp
import msgspec

from ..client import Client
from ..errors import BadInput, Error, Unavailable
from ..protocol import Status
from ..sizes import size_text
from ..text import printable
from . import metrics, scrape
from .clock import complete, now
from .player import Player
from .prompts import Prompts
from .results import Depth, Record, Run, Scenario
from .session import Play
from .stream import Failure, Reply, refusal
from .traces import Request

TICK_S, SCRAPE_S, SHORT_TIMEOUT_S = 0.05, 1.0, 10.0
LOADS_TOLD_S = 1.5  # clients tell the daemon of their loads each second
KEEP_ALIVE_S = 2  # below a server's, so that no request meets a closing connection
MAX_BODY = 2**25  # bytes of a reply that is not a stream
SHORT = 0.01  # of the output may be missing, or the load is lighter than the traces'
FULL_HBM, QUEUE = 0.8, 0.25  # means over the window from which these count as run out


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None


class _Models(msgspec.Struct):
    data: list[_Card]


class Server:
    """It fills in the scenario's model, engine, HBM size and pool size."""

    def __init__(self, scenario: Scenario, key: str, pool: str | None) -> None:
        assert scenario.live
        self._settings, self._key, self._pool = scenario.live, key, pool
        self._prompts = Prompts(scenario.seed, scenario.live.vocabulary)
        # Each run has its own prefixes, or it would hit what an earlier one left in the caches.
        self._marker, self._runs = scenario.live.marker or secrets.token_hex(), itertools.count()
        status, share = self._status(), scenario.dram_share_bytes
        if status and share and status.capacity_bytes > share:
            raise BadInput(
                f"the pool has {size_text(status.capacity_bytes)}, but these GPUs' share of "
                f"--node-dram is {size_text(share)}; start a smaller pool"
            )
        self._settings.pool_bytes = status.capacity_bytes if status else None
        complete(self._meet())

    def run(self, player: Player, name: str) -> Run:
        self._mark = zlib.crc32(f"{self._marker!a} {next(self._runs)}".encode())
        self._lags: list[float] = []
        self._samples: list[scrape.Sample] = []  # in the window
        self._ends: list[tuple[scrape.Sample, Status | None]] = []
        self._unsent = 0  # output tokens
        self._duration = player.scenario.duration_s
        complete(self._play(player))
        run = metrics.summarize(player, name, "measured")
        if run.requests:
            self._add_observations(run)
        if self._unsent > SHORT * run.output_tokens:
            run.problems.append(
                f"replies lacked {self._unsent:,} of the tokens asked for; "
                "the server must honour ignore_eos"
            )
        return metrics.judged(run, player.scenario.targets)

    async def serve(self, play: Play, request: Request, output: int, record: Record) -> None:
        fields = {
            "model": self._settings.model,
            "prompt": msgspec.Raw(self._prompts.json(play, request, self._mark)),
            "max_tokens": output,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_cached_tokens_details": True,
        }
        body = aiohttp.BytesPayload(msgspec.json.encode(fields), content_type="application/json")
        del fields
        reply = Reply(record, output, self._settings.engine == "sglang")
        try:
            async with self._request("POST", "/v1/completions", body) as response:
                await reply.read(response.content.iter_any())
            self._unsent += output - record.output_tokens
        except Failure as failure:
            record.failure, record.error = failure.args[0], self._safe(failure.args[1])

    @asynccontextmanager
    async def measuring(self) -> AsyncIterator[None]:
        self._ends.append((await self._scrape(), await self._status_if_up()))
        async with asyncio.TaskGroup() as group:
            watchers = [group.create_task(watch) for watch in (self._watch_lag(), self._watch())]
            yield
            for watcher in watchers:
                watcher.cancel()
        self._ends.append((await self._scrape(), await self._status_if_up()))

    def _session(self) -> aiohttp.ClientSession:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        )
        return self._http

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Every way to fail becomes a `Failure`. No redirect is followed."""
        seconds = self._settings.timeout_s if body else SHORT_TIMEOUT_S
        url, timeout = self._settings.url + path, aiohttp.ClientTimeout(seconds)
        try:
            async with self._http.request(
                method, url, data=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise refusal(response.status, await _text(response))
                yield response
        except TimeoutError:
            raise Failure("timeout", f"no whole reply in {seconds:g} s") from None
        except aiohttp.ClientError as error:
            refused = isinstance(error, aiohttp.ClientConnectorError)
            raise Failure("refused" if refused else "server_error", str(error)) from None

    def _safe(self, text: str) -> str:
        """A server's words may hold the key, or codes for the terminal."""
        text = text.replace(self._key, "[key]") if self._key else text
        return printable(text.strip()[:300])

    async def _meet(self) -> None:
        settings, cards = self._settings, []
        async with self._session():
            try:
                async with self._request("GET", "/v1/models") as response:
                    cards = msgspec.json.decode(await _text(response), type=_Models).data
            except (Failure, ValueError, RecursionError) as error:
                if not settings.model:
                    raise Unavailable(
                        f"{settings.url}/v1/models: {self._safe(str(error.args[-1]))}; "
                        "check --url and the API key, or give --model"
                    ) from None
            sample = await self._scrape()
        if not (settings.model or cards):
            raise BadInput(f"{settings.url} lists no models; give --model")
        settings.model = settings.model or cards[0].id
        settings.hbm_tokens = int(max(sample.get("hbm_tokens", [0]))) or None
        settings.engine = next((self._safe(card.owned_by) for card in cards if card.owned_by), None)

    async def _play(self, player: Player) -> None:
        async with self._session():
            await player.play(self)

    async def _scrape(self) -> scrape.Sample:
        with suppress(Failure, ValueError):
            async with self._request("GET", "/metrics") as response:
                return scrape.parse(await _text(response))
        return {}

    def _status(self) -> Status | None:
        if not self._pool:
            return None
        with Client(self._pool, SHORT_TIMEOUT_S) as client:
            return client.status()

    async def _status_if_up(self) -> Status | None:
        await asyncio.sleep(LOADS_TOLD_S if self._pool else 0)
        with suppress(Error):
            return await asyncio.to_thread(self._status)
        return None

    async def _watch(self) -> None:
        closes = now() + (self._duration or float("inf"))
        while now() < closes:
            self._samples.append(await self._scrape())
            await asyncio.sleep(SCRAPE_S)

    async def _watch_lag(self) -> None:
        """A stall counts once for each tick that it held up."""
        due = now()
        while True:
            await asyncio.sleep((due := due + TICK_S) - now())
            self._lags.append(max(0, now() - due))

    def _add_observations(self, run: Run) -> None:
        (before, pool_before), (after, pool_after) = self._ends
        run.client_lag_s = metrics.spread(self._lags)
        if depths := [sum(sample["queue"]) for sample in self._samples if "queue" in sample]:
            run.queue_depth = Depth(fmean(depths), max(depths))
        grown = {key: scrape.growth(before, after, key) for key in scrape.VLLM_SOURCES.values()}
        counts = {key: int(count) for key, count in grown.items() if count is not None}
        if run.tokens_from["hbm"] is None and sum(counts.values()) == run.input_tokens > 0:
            if counts.get("cached") == 0:  # nothing came from outside the engine
                counts["dram"] = counts.pop("cached")
            run.tokens_from = metrics.sources(counts)  # the sums agree, so it had no other traffic
        if (loaded := scrape.growth(before, after, "link_bytes")) or run.tokens_from["dram"] == 0:
            run.link_bytes = int(loaded or 0)
        busy = scrape.growth(before, self._samples[-1], "busy_s") if self._samples else None
        if busy is not None and len(self._samples) > 1:
            run.gpu_busy = min(1, busy / len(self._samples[-1].get("queue", [0])) / run.window_s)
        if pool_before and pool_after:
            _add_daemon_counts(run, pool_before, pool_after, after.get("page_size", [0])[0])
        limit = self._limit(run)
        run.limit = limit.value if limit else None

    def _limit(self, run: Run) -> metrics.Limit | None:
        """None where the server's figures show nothing running out."""
        needed, computed = run.input_tokens - run.reusable_tokens, run.tokens_from["recompute"]
        if computed and "unknown" not in run.tokens_from and computed > 2 * needed:
            return metrics.Limit.CACHE
        if not run.queue_depth or run.queue_depth.mean < QUEUE:
            return None
        used = [fmean(sample["hbm_used"]) for sample in self._samples if "hbm_used" in sample]
        return metrics.Limit.HBM if used and fmean(used) >= FULL_HBM else metrics.Limit.PREFILL


def _add_daemon_counts(run: Run, before: Status, after: Status, page_size: float) -> None:
    run.pool_bytes = after.capacity_bytes
    was, grown = (
        {n.namespace: n.counts["loaded_bytes"] for n in s.namespaces} for s in (before, after)
    )
    grown = {name: count - was.get(name, 0) for name, count in grown.items()}
    if min(grown.values(), default=0) < 0:  # the daemon was restarted
        return
    run.link_bytes = run.link_bytes or sum(grown.values())
    page_bytes = Counter[str]()
    for space in after.spaces:
        page_bytes[space.namespace] += space.page_bytes
    if page_size:
        run.daemon_tokens = round(
            page_size * sum(grown.get(n, 0) / size for n, size in page_bytes.items())
        )


async def _text(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    while chunk := await response.content.read(MAX_BODY - len(data)):
        data += chunk
    return data.decode(errors="replace")
