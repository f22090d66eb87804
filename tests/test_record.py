import gzip
import json
import random
import shutil
import socket
import subprocess
import sys
import threading
import zlib
from http.client import HTTPConnection, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

import brotli
import pytest
from click.testing import CliRunner

from kvstore.record import journal, recorder, sessions
from kvstore.record.cli import record
from kvstore.replay import reading

from .support import ROOT, eventually, run

if sys.version_info < (3, 14):
    from backports import zstd
else:
    from compression import zstd

SSE, JSON = {"Content-Type": "text/event-stream"}, {"Content-Type": "application/json"}
SECRET = "swordfish"


def words(seed, count):
    rng = random.Random(seed)
    return " ".join(f"{SECRET[: rng.randint(2, 9)]}{rng.randrange(99)}" for _ in range(count))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def sse(*events):
    return b"".join(b"event: x\r\ndata: %s\r\n\r\n" % json.dumps(e).encode() for e in events)


def chat_reply(tokens, task=None, **more):
    calls = task and [{"function": {"name": "spawn", "arguments": json.dumps({"task": task})}}]
    choice = {"message": {"content": SECRET, "tool_calls": calls}, "finish_reason": "stop"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 7, **more}
    return json.dumps({"choices": [{**choice, "stop_reason": SECRET}], "usage": usage}).encode()


def messages_stream(tokens, read=0, task=None):
    usage = {"input_tokens": 3, "cache_read_input_tokens": read, "output_tokens": 1}
    usage["cache_creation_input_tokens"] = tokens - read - 3
    parts = json.dumps({"prompt": task or ""})
    deltas = [{"partial_json": parts[:20]}, {"partial_json": parts[20:]}] if task else []
    return sse(
        {"type": "message_start", "message": {"id": SECRET, "content": [], "usage": usage}},
        *({"type": "content_block_delta", "delta": d} for d in [{"text": SECRET}, *deltas]),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use" if task else "end_turn"},
            "usage": {"output_tokens": 7, "input_tokens": None},
        },
        {"type": "message_stop"},
    )


def traces(folder):
    return list(reading.read(reading.find([folder]).items()))


class Tape:
    """A recorder with no network and no clock."""

    def __init__(self, folder):
        self.folder, self.recorder, self.now = folder, recorder.Recorder(folder), 0

    def add(self, body, reply, at=None, took=1, headers=(), coding=None):
        self.now = self.now + 2 if at is None else at
        kind = (SSE if reply.startswith((b"event", b"data")) else JSON).copy()
        if coding:
            kind["Content-Encoding"], reply = coding[0], coding[1](reply)
        bodies = [recorder.Body(self.recorder, dict(h), True) for h in (headers, kind)]
        bodies[0].add(json.dumps({"model": "m", **body}).encode())
        for start in range(0, len(reply), 11):
            bodies[1].add(reply[start : start + 11])
        bodies[0].start, bodies[1].end = self.now, self.now + took
        bodies[1]._chunks = [(self.now + 0.25, chunk) for _, chunk in bodies[1]._chunks]
        self.recorder._record(*bodies)

    def chat(self, messages, task=None, **options):
        tokens = sum(len(message["content"].split()) for message in messages)
        self.add({"messages": messages}, chat_reply(tokens, task), **options)

    def files(self):
        self.recorder.close()
        assert not self.recorder.skipped
        return [json.loads(path.read_text()) for path in self.folder.iterdir()]

    def calls(self):
        [file] = self.files()
        return file["requests"]


@pytest.fixture
def tape(tmp_path):
    return Tape(tmp_path)


def shared(a, b):
    pairs = zip(a["hash_ids"], b["hash_ids"], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_the_stored_formats(tape):
    """Users keep these files. Fields may be added; none may change."""
    task, first = words("task", 70), [user(words(0, 130))]
    tape.add({"messages": first}, messages_stream(130, task=task), at=100)
    tape.chat([user(task)], at=101.5, took=2)
    tape.add({"messages": [*first, assistant("a"), user("b")]}, messages_stream(200, 130), at=104)
    [path] = tape.folder.iterdir()
    lines = """\
{"journal":1,"thread":0,"subagent":false,"call":{"t":0,"type":"s","model":"m","in":130,"out":7,\
"hash_ids":[1,2],"stop":"tool_use","api_time":1,"ttft":0.25,"cached_tokens":0}}
{"journal":1,"thread":1,"subagent":true,"call":{"t":1.5,"type":"n","model":"m","in":70,"out":7,\
"hash_ids":[3],"stop":"end_turn","api_time":2.0}}
{"journal":1,"thread":0,"subagent":false,"call":{"t":4,"type":"s","model":"m","in":200,"out":7,\
"hash_ids":[1,2,4],"stop":"end_turn","api_time":1,"ttft":0.25,"cached_tokens":130}}
"""
    assert path.suffix == ".jsonl" and path.read_text() == lines
    a, b, c = (json.loads(line)["call"] for line in lines.splitlines())
    marker = {"t": 3.5, "type": "subagent", "agent_id": "agent_1", "subagent_type": "recorded"}
    marker |= {"status": "completed", "duration_ms": 2000, "models": ["m"]}
    head = {"id": path.stem, "models": ["m"], "block_size": 64, "hash_id_scope": "local"}
    requests = [a, {**marker, "requests": [{**b, "t": 0}]}, {**c, "think_time": 3}]
    assert tape.files() == [{**head, "requests": requests}]
    assert path.with_suffix(".json").stat().st_mode & 0o777 == 0o600

    path.write_text(lines + lines[:50])  # as a kill might leave it
    for trace in traces(tape.folder):
        parent, child, last = trace.requests
        assert (child.previous, child.start, last.joins) == (parent, 1.5, [child])
        assert parent.stop == "tool_use" and trace.ideal_hit_tokens() == 128


def test_a_conversation_keeps_its_reuse_as_cache_markers_move(tape):
    history, sizes = [], [5000, 5100, 9000, 9010, 20_000]
    for turn, tokens in enumerate(sizes):
        mark = {"cache_control": {"type": "ephemeral"}}
        newest = user([{"type": "text", "text": words(turn, 300), **mark}])
        body = {
            "tools": [{"name": "t", "description": words("tool", 500), **(mark if turn else {})}],
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: {turn}"},
                {"type": "text", "text": words("system", 500)},
            ],
            "messages": [*history, newest],
        }
        tape.add(body, messages_stream(tokens))  # the server's cache had expired
        history += [user(words(turn, 300)), assistant("ok")]
    assert [call["in"] for call in tape.calls()] == sizes
    assert traces(tape.folder)[0].ideal_hit_tokens() == sum(n // 64 * 64 for n in sizes[:-1])


@pytest.mark.parametrize("seed", range(3))
def test_reuse_is_close_to_a_tokenizers_whatever_the_client_does_to_its_history(tape, seed):
    rng, history, prompts = random.Random(seed), [user(words("first", 900))], []
    system = {"role": "system", "content": words("system", 2000)}
    for turn in range(25):
        prompts.append(" ".join(message["content"] for message in [system, *history]).split())
        tape.chat([system, *history])
        match rng.randrange(8) if len(history) > 6 else None:
            case 0:  # rewind
                del history[-4:]
            case 1:  # clear an old tool result
                history[rng.randrange(2, len(history), 2)] = user("cleared")
            case 2:  # a sliding window
                del history[:2]
            case 3:  # the date at the end of the system prompt
                system = {**system, "content": f"{words('system', 2000)} {turn}"}
        history += [assistant(words(-turn, 40)), user(words(turn, rng.randrange(1000)))]
    seen, truth = set(), 0
    for tokens in prompts:
        key = None
        for at in range(0, len(tokens) - 63, 64):
            key = hash((key, *tokens[at : at + 64]))
            truth += 64 * (key in seen)
            seen.add(key)
    assert len(tape.calls()) == 25
    assert traces(tape.folder)[0].ideal_hit_tokens() == pytest.approx(truth, rel=0.01)


@pytest.mark.parametrize("change", [{"model": "other"}, {"tools": [{"name": "new"}]}])
def test_another_model_or_tool_list_shares_nothing(tape, change):
    body = {"tools": [{"name": "old"}], "messages": [user(words(0, 1000))]}
    tape.add(body, chat_reply(1000))
    tape.add(body | change, chat_reply(1000))
    assert shared(*tape.calls()) == 0


def test_the_servers_own_hit_corrects_the_estimate(tape):
    for text, cached in ("a", 0), ("b", 1920):  # a short system prompt of many tokens
        body = {"system": words("dense", 100), "messages": [user(words(text, 900))]}
        tape.add(body, messages_stream(3000, cached), headers={"x-session-id": "s"})
    assert shared(*tape.calls()) == 30


def test_token_ids_and_growing_prompts(tape):
    for prompt in range(1000), range(2000), [*range(1280), *range(5, 1000)]:
        tape.add({"prompt": list(prompt)}, chat_reply(len(prompt)), headers={"x-session-id": "s"})
    tape.add({"prompt": words(0, 640)}, chat_reply(640))
    tape.add({"prompt": words(0, 900)}, chat_reply(900))
    text, ids = sorted((file["requests"] for file in tape.files()), key=len)
    assert [shared(*ids[:2]), shared(*ids[1:])] == [15, 20] and shared(*text) in (9, 10)


def test_an_image_weighs_what_it_costs(tape):
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 10**6}}
    for end in "a", "b":
        body = {"messages": [user(words(0, 8000)), assistant("ok"), user([end * 300, image])]}
        tape.add(body, chat_reply(9000))
    assert shared(*tape.calls()) == pytest.approx(8000 / 64, rel=0.05)


def test_responses_that_the_server_stores(tape):
    for turn, tokens in enumerate([700, 1000, 1500]):
        usage = {"input_tokens": tokens, "output_tokens": 7, "input_tokens_details": {}}
        done = {"id": f"r{turn}", "status": "completed", "usage": usage}
        done["output"] = [{"type": "function_call", "arguments": "{}"}]
        reply = sse(
            {"type": "response.created", "response": {"id": f"r{turn}", "usage": None}},
            {"type": "response.output_text.delta", "delta": "hi"},
            {"type": "response.completed", "response": done},
        )
        body = {"input": words(turn, 50), "previous_response_id": turn and f"r{turn - 1}"}
        tape.add({"instructions": "be brief", **body}, reply)
    a, b, c = tape.calls()
    assert (shared(a, b), shared(b, c), c["stop"], c["ttft"]) == (10, 15, "tool_use", 0.25)


def test_counts_are_estimated_and_marked_where_a_reply_has_none(tape, caplog):
    chunk = {"choices": [{"delta": {"content": "x" * 40}, "finish_reason": "length"}]}
    history = [user("a" * 4000), assistant("x" * 40), user("b" * 4000)]
    for count in 1, 3:
        tape.add({"messages": history[:count]}, sse(chunk) + b"data: [DONE]\n\n")
    a, b = tape.calls()
    assert (a["estimated"], a["out"], a["stop"], shared(a, b)) == (True, 10, "max_tokens", 15)
    assert b["in"] == pytest.approx(2010, abs=20) and caplog.text.count("include_usage") == 1


def test_agents_with_the_same_prompts_at_once_are_separate_sessions(tape):
    histories = [[user(words("same", 200))] for _ in range(3)]
    for turn in range(3):
        for lane, history in enumerate(histories):
            tape.chat(history, at=10 * turn + lane / 10)
            history += [assistant(words(lane, 64)), user("go on")]
    assert [len(file["requests"]) for file in tape.files()] == [3, 3, 3]
    assert [trace.ideal_hit_tokens() for trace in traces(tape.folder)] == [192 + 256] * 3


def test_a_fork_beside_its_conversation_keeps_their_reuse(tape):
    history = [user(words(0, 640)), assistant("ok")]
    tape.chat(history[:1], at=0)
    tape.chat([*history, user("a")], at=2)
    tape.chat([*history, user("b")], at=2.5)
    assert [entry["type"] for entry in tape.calls()] == ["n", "n", "subagent"]
    assert traces(tape.folder)[0].ideal_hit_tokens() == 2 * 640


def test_a_named_session_with_side_calls_compaction_and_a_background_agent(tape):
    named = {"x-claude-code-session-id": SECRET}
    agent = {**named, "x-claude-code-agent-id": SECRET}
    main = [user(words("main", 100)), assistant("a"), user("b")]
    tape.chat([user("write a title")], at=0, headers=named)
    tape.chat(main[:1], at=0.1, took=3, headers=named)
    tape.chat([user(words("job", 10))], at=4, headers=agent)
    tape.chat(main, at=6, headers=named)
    tape.chat([user(words("job", 20))], at=8, headers=agent)
    tape.chat([user(words("summary", 50))], at=10, headers=named)
    assert [entry["t"] for entry in tape.calls()] == [0.1, 1.1, 4, 6, 10]
    requests = traces(tape.folder)[0].requests
    shape = [(r.input_tokens, r.agent, r.previous and r.previous.input_tokens) for r in requests]
    assert shape == [
        *[(100, 0, None), (3, 1, 100), (10, 2, 100), (20, 2, 10), (102, 0, 100), (50, 0, 102)]
    ]
    assert requests[3].start == 8 and requests[-1].joins == [requests[3]]


@pytest.mark.parametrize(
    "coding",
    {"gzip": gzip, "deflate": zlib, "br": brotli, "zstd": zstd}.items(),
    ids=lambda coding: coding[0],
)
def test_compressed_replies_are_read_up_to_a_limit(tape, coding, monkeypatch, caplog):
    coding = coding[0], coding[1].compress
    tape.add({"messages": [user("a")]}, messages_stream(99), coding=coding)
    monkeypatch.setattr(recorder, "MAX_BODY", 10**5)
    tape.add({"messages": [user("a")]}, chat_reply(5) + b" " * 10**6, coding=coding)
    assert "once unzipped" in caplog.text
    assert [request.input_tokens for request in traces(tape.folder)[0].requests] == [99]


@pytest.mark.parametrize(("limit", "value"), [("MAX_THREADS", 3), ("MAX_MEMORY", 8000)])
def test_idle_sessions_end_when_memory_is_short(tape, monkeypatch, limit, value):
    monkeypatch.setattr(sessions, limit, value)
    for number in range(10):
        tape.chat([user(words(number, 300))])
    assert len(list(tape.folder.glob("*.jsonl"))) == 3 and len(tape.files()) == 10


def test_a_full_disk_costs_only_the_calls_that_met_it(tape, monkeypatch, caplog):
    def half(path, *args, **options):
        with path.open("ab") as file:
            file.write(b'{"journal":1,"thr')
        raise OSError(28, "No space left on device")

    for full in True, False, True, False:
        with monkeypatch.context() as patch:
            if full:
                patch.setattr(journal, "open", half, raising=False)
            tape.chat([user(words(0, 64))])
    assert tape.recorder.skipped == 2 and "No space" in caplog.text
    assert [len(trace.requests) for trace in traces(tape.folder)] == [2]


class Upstream(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers.items(), body))
        self.server.reply(self)

    do_GET = do_POST

    def send(self, status, headers, body):
        self.send_response_only(status, "As Sent")
        for header in [*headers, ("Content-Length", len(body))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def start_stream(self, chunk):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        self.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(chunk), chunk))
        self.close_connection = True


class Rig:
    """The real command, in front of a mock."""

    def __init__(self, folder):
        self.folder, self.upstream = folder, ThreadingHTTPServer(("127.0.0.1", 0), Upstream)
        self.upstream.seen = []
        threading.Thread(target=self.upstream.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{self.upstream.server_port}/v1"
        command = sys.executable, "-m", "kvstore", "record", url, "--out", folder, "--port", "0"
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, text=True, cwd=ROOT, **pipes)
        address = self.process.stdout.readline().split()[2]
        assert address.startswith("http://127.0.0.1:")
        self.port = int(address.removesuffix("/v1").rpartition(":")[2])

    def ask(self, body, reply, path="/v1/messages", method="POST", headers=()):
        self.upstream.reply = reply
        self.client = HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.client.putrequest(method, path, skip_accept_encoding=True)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        for header in [*headers, *([("Content-Length", len(body))] if body else [])]:
            self.client.putheader(*header)
        self.client.endheaders(body)
        return self.client.getresponse()

    def written(self):
        return b"".join(path.read_bytes() for path in self.folder.glob("*"))

    def stop(self):
        self.process.terminate()
        return self.process.communicate()[1]

    def close(self):
        self.process.kill()
        self.upstream.shutdown()
        self.upstream.server_close()


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path / "traces")
    yield rig
    rig.close()


def test_traffic_passes_unchanged_whether_or_not_it_can_be_recorded(rig):
    good = json.dumps({"messages": [user(SECRET)]}, indent=3).encode()
    zipped = [("Content-Encoding", "gzip"), *JSON.items()]
    cookies = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("request-id", SECRET)]
    keys = [("Authorization", f"Bearer {SECRET}"), ("x-api-key", SECRET), ("x-a", "1")]
    keys += [("x-a", "2")]
    cases = [
        ("POST", f"/v1/messages?k={SECRET}%2f+", keys, good, 200, cookies, chat_reply(9)),
        ("POST", "/v1/responses", zipped, gzip.compress(good), 200, zipped, gzip.compress(b"{}")),
        ("POST", "/v1/messages", keys, SECRET.encode() + b"\xff", 200, zipped, b"not gzip"),
        ("POST", "/v1/messages", [], b"[" * 10**5, 200, [], chat_reply(9)),
        ("POST", "/v1/messages", [], good, 200, [], chat_reply(SECRET)),
        ("POST", "/v1/messages", [], good, 429, [("Retry-After", "3")], chat_reply(9)),
        ("POST", "/v1/messages/count_tokens", [], good * 10**5, 200, [], chat_reply(9)),
        ("GET", "/v1/a%2Fb/../%0a//c", [], b"", 307, [("Location", "/v1/elsewhere")], b""),
    ]
    for broken in False, True:
        for method, path, headers, body, *answer in cases:
            reply = rig.ask(body, lambda h, answer=answer: h.send(*answer), path, method, headers)
            assert (reply.status, reply.reason, reply.read()) == (answer[0], "As Sent", answer[2])
            assert reply.getheaders() == [*answer[1], ("Content-Length", str(len(answer[2])))]
            host = "Host", f"127.0.0.1:{rig.upstream.server_port}"
            length = [("Content-Length", str(len(body)))] if body else []
            assert rig.upstream.seen.pop() == (method, path, [host, *headers, *length], body)
        if not broken:
            eventually(rig.written)
            assert SECRET.encode() not in rig.written()
            shutil.rmtree(rig.folder)
    with socket.create_connection(("127.0.0.1", rig.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nx-api-key: {SECRET}\0\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    said = rig.stop()
    assert "recorded: 1, not recorded: 9" in said and SECRET not in said
    assert rig.process.returncode == 0


def test_streams_are_not_held_back_and_end_as_they_did(rig):
    body, left = {"messages": [user("a")]}, threading.Event()
    head = messages_stream(70).rsplit(b"event", 2)[0]

    def until_the_client_leaves(handler):
        handler.start_stream(head)
        if handler.rfile.read(1) == b"":
            left.set()

    reply = rig.ask(body, until_the_client_leaves, "/messages")
    assert reply.read(len(head)) == head and rig.upstream.seen[0][1] == "/v1/messages"
    rig.client.close()
    assert left.wait(30)
    with pytest.raises(IncompleteRead) as cut:
        rig.ask(body, lambda handler: handler.start_stream(head)).read()
    assert cut.value.partial == head

    rig.upstream.shutdown()
    rig.upstream.server_close()
    reply = rig.ask(body, None)
    assert reply.status == 502 and "no reply" in json.load(reply)["error"]["message"]
    rig.stop()
    [path] = rig.folder.glob("*.json")
    calls = json.loads(path.read_text())["requests"]
    assert [(call["in"], call["stop"], call["estimated"]) for call in calls] == [(70, "", True)] * 2


def test_a_conversation_survives_a_kill_and_replays_with_its_reuse(rig):
    history, sizes = [], [1000, 3000, 3100, 8000]
    for turn, tokens in enumerate(sizes):
        history += [user(words(turn, 500))]
        stream = messages_stream(tokens, sizes[turn - 1] if turn else 0)
        rig.ask({"messages": history}, lambda h, s=stream: h.send(200, SSE.items(), s)).read()
        history += [assistant(SECRET)]
    eventually(lambda: rig.written().count(b"\n") == len(sizes))
    rig.process.kill()
    options = "--whole", "--concurrency", "1", "--json"
    [*_, replayed] = json.loads(run("kvstore", "replay", rig.folder, *options).stdout)["runs"]
    reused = replayed["input_tokens"] - replayed["tokens_from"]["recompute"]
    assert (replayed["input_tokens"], reused) == (sum(sizes), sum(n // 64 * 64 for n in sizes[:-1]))


@pytest.mark.parametrize(
    ("url", "cause"),
    [("localhost:8000", "http://"), (f"http://me:{SECRET}@127.0.0.1:1", "no credentials")],
)
def test_a_bad_url_is_refused_and_not_repeated(tmp_path, url, cause):
    result = CliRunner().invoke(record, [url, "--out", tmp_path])
    assert result.exit_code == 1 and cause in result.output and SECRET not in result.output
