"""An OpenAI-style server with an endless prefix cache, which reports hits as the engines do."""

import asyncio
import json
import sys
import threading
from collections import Counter
from contextlib import contextmanager

from aiohttp import web

PAGE = 16


class MockEngine:
    def __init__(self, kind="openai", fault=lambda number, request: None):
        """`fault` may return a coroutine or a reply, to answer a request in its own way."""
        self.kind, self.fault = kind, fault
        self.bodies, self.keys, self.pages, self.counts = [], set(), set(), Counter()

    async def models(self, request):
        return web.json_response({"data": [{"id": "m", "owned_by": self.kind}]})

    async def metrics(self, request):
        by_source = "vllm:prompt_tokens_by_source_total"
        lines = {
            "sglang": [
                'sglang:num_queue_reqs{dp_rank="0"} 1',
                'sglang:num_queue_reqs{dp_rank="1"} 2',
            ],
            "vllm": [
                'vllm:num_requests_waiting{engine="0"} 3.0',
                'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0',
                f'{by_source}{{source="external_kv_transfer"}} 0',
                *(f'{by_source}{{source="{name}"}} {n}' for name, n in self.counts.items()),
            ],
        }.get(self.kind)
        return web.Response(text="\n".join(lines) + "\n") if lines else web.Response(status=404)

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        if (reply := self.fault(len(self.bodies), request)) is not None:
            return await reply if asyncio.iscoroutine(reply) else reply
        prompt, key, cached = body["prompt"], 0, 0
        for start in range(0, len(prompt) - PAGE + 1, PAGE):
            key = hash((key, *prompt[start : start + PAGE]))
            cached += PAGE * (key in self.pages)
            self.pages.add(key)
        self.counts.update(local_cache_hit=cached, local_compute=len(prompt) - cached)
        last = {"usage": {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}}
        if self.kind == "openai":
            last["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        if self.kind == "sglang" and cached:
            tiers = {"device": PAGE, "host": 0, "storage": cached - PAGE}
            last["sglext"] = {"cached_tokens_details": tiers}
        if self.kind == "connector":
            tiers = {"hbm": 0, "dram": cached, "other": 0, "recompute": len(prompt) - cached}
            last["kv_transfer_params"] = {"kvstore_tokens_from": tiers}
        return await stream(request, body["max_tokens"], last, 0.001)

    @contextmanager
    def serving(self):
        """Yields its URL."""
        app, loop = web.Application(client_max_size=2**26), asyncio.new_event_loop()
        app.add_routes([web.get("/v1/models", self.models), web.get("/metrics", self.metrics)])
        app.add_routes([web.post("/v1/completions", self.complete)])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


async def stream(request, tokens, last, step_s):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(tokens):
        await asyncio.sleep(step_s)
        await response.write(
            b'data: {"id":"cmpl-0123456789ab","object":"text_completion","created":1,"model":"m",'
            b'"choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":null}]}\n\n'
        )
    await response.write(f"data: {json.dumps(last)}\r\n\r\ndata: [DONE]\n\n".encode())
    return response


class Fast(MockEngine):
    """For the benchmark: it parses no prompt, and streams 50 tokens a second to everyone."""

    async def complete(self, request):
        tail = (await request.read()).rpartition(b"]")[2]
        return await stream(request, json.loads(b"{" + tail[1:])["max_tokens"], {}, 0.02)


if __name__ == "__main__":
    with Fast().serving() as url:
        print(url, flush=True)
        sys.stdin.read()
