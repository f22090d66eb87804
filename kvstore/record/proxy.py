"""The proxy. It changes only what belongs to one hop: Host, and the connection's own headers."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..errors import BadInput
from .prompts import PATHS
from .recorder import Body, Recorder

GRACE_S = 2.5  # at a stop, aiohttp gives replies under way twice this long
HOP = {"connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"}
CLIENT_ADDS = "Accept", "Accept-Encoding", "Content-Type", "User-Agent"
SERVER_ADDS = "Content-Type", "Date", "Server"
LIMITS = {"max_line_size": 2**16, "max_field_size": 2**16}


class Relayed(web.StreamResponse):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        headers = _end_to_end(reply.headers)
        super().__init__(status=reply.status, reason=reply.reason, headers=headers)
        self.lacks = [name for name in SERVER_ADDS if name not in headers]


class Proxy:
    def __init__(self, upstream: URL, client: aiohttp.ClientSession, recorder: Recorder) -> None:
        self._origin, self._base = str(upstream.origin()), upstream.raw_path.rstrip("/")
        self._client, self._recorder = client, recorder

    async def relay(self, request: web.Request) -> web.StreamResponse:
        path = request.rel_url.raw_path_qs
        if not path.startswith(f"{self._base}/"):  # a client may repeat the /v1, or leave it out
            path = self._base + path
        call = request.method == "POST" and request.path.rstrip("/").endswith(PATHS)
        sent, received, response = Body(self._recorder, request.headers, call), None, None
        try:
            async with self._client.request(
                request.method,
                URL(self._origin + path, encoded=True),
                headers=_end_to_end(request.headers, "host", "expect"),
                data=_copied(request.content, sent) if request.body_exists else None,
                allow_redirects=False,
            ) as reply:
                call = call and reply.status == 200
                received, response = Body(self._recorder, reply.headers, call), Relayed(reply)
                await response.prepare(request)
                async for chunk in _copied(reply.content, received):
                    await response.write(chunk)
        except (aiohttp.ClientError, OSError) as error:
            if response is None:
                cause = error if isinstance(error, OSError) else type(error).__name__
                message = f"kvstore record got no reply from {self._origin}: {cause}"
                body = {"type": "error", "error": {"type": "api_error", "message": message}}
                return web.json_response(body, status=502)
            if request.transport:
                request.transport.close()  # a reply that was cut short must not look whole
        finally:  # also when the client leaves, which cancels this task
            if call and received:
                self._recorder.submit(sent, received)
            else:
                sent.drop()
        return response


async def _copied(stream: aiohttp.StreamReader, copy: Body) -> AsyncIterator[bytes]:
    async for chunk in stream.iter_any():
        copy.add(chunk)
        yield chunk


def _end_to_end(headers: CIMultiDictProxy[str], *also: str) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", ())).lower().replace(" ", "").split(",")
    hop = HOP.union(named, also)
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in hop)


async def _as_sent(request: web.Request, response: web.StreamResponse) -> None:
    for name in response.lacks if isinstance(response, Relayed) else ():
        response.headers.popall(name, None)


async def serve(
    upstream: URL, host: str, port: int, recorder: Recorder, ready: Callable[[URL], None]
) -> None:
    """Until SIGINT, SIGTERM or SIGHUP."""
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # its errors quote headers
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # uvicorn closes at 5 s
        timeout=aiohttp.ClientTimeout(),  # none: the client decides how long to wait
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=CLIENT_ADDS,
        auto_decompress=False,
        **LIMITS,  # type: ignore[arg-type]
    ) as client:
        app = web.Application(handler_args={"auto_decompress": False, **LIMITS})
        app.router.add_route("*", r"/{path:[\s\S]*}", Proxy(upstream, client, recorder).relay)
        app.on_response_prepare.append(_as_sent)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=GRACE_S
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            port = runner.addresses[0][1]
            if upstream.port == port and upstream.host in (host, "localhost", "127.0.0.1"):
                raise BadInput(f"{upstream} is this proxy itself; give it another --port")
            ready(URL.build(scheme="http", host=host, port=port, path=upstream.path.rstrip("/")))
            await stop.wait()
        finally:
            await runner.cleanup()
