"""What `kvstore record` adds to a streamed call with a prompt of 142K tokens"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
from aiohttp import web

from .common import Row, beside, medians

TOKENS, MESSAGES, OUTPUT, ROUNDS = 142_000, 200, 444, 40
TOKEN = b'data: {"choices":[{"delta":{"content":"word"}}]}\n\n'
USAGE = b'data: {"usage":{"prompt_tokens":%d,"completion_tokens":%d}}\n\n' % (TOKENS, OUTPUT)


async def _answer(request: web.Request) -> web.StreamResponse:
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(TOKEN)
    await asyncio.sleep(0.005)
    await response.write(TOKEN * (OUTPUT - 1) + USAGE)
    return response


async def _first_token_ms(client: aiohttp.ClientSession, url: str, body: bytes) -> float:
    await asyncio.sleep(0.05)  # the last call is written meanwhile
    began = time.perf_counter()
    async with client.post(f"{url}/v1/chat/completions", data=body) as reply:
        await reply.content.readany()
        first = time.perf_counter()
        await reply.read()
    return 1000 * (first - began)


async def _rounds(folder: str) -> list[list[float]]:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    direct = f"http://127.0.0.1:{runner.addresses[0][1]}"
    messages = [
        {"role": "user", "content": f"{n:4}" * (TOKENS // MESSAGES)} for n in range(MESSAGES)
    ]
    body = json.dumps({"model": "m", "stream": True, "messages": messages}).encode()
    command = sys.executable, "-m", "kvstore", "record", direct, "--port", "0", "--out", folder
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            assert proxy.stdout
            urls = direct, proxy.stdout.readline().split()[2]
            async with aiohttp.ClientSession() as client:
                return [
                    [await _first_token_ms(client, u, body) for u in urls] for _ in range(ROUNDS)
                ]
        finally:
            proxy.terminate()
            await runner.cleanup()


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        direct, recorded = medians(asyncio.run(_rounds(folder)))
        [trace] = Path(folder).iterdir()
        assert len(json.loads(trace.read_text())["requests"]) == ROUNDS
    figures = {"direct": direct, "recorded": recorded}
    yield beside("first token: added ms", figures, "ms", recorded - direct)
