"""Which session, and which of its threads of talk, a call belongs to."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from ..replay.formats import MAX_TOKENS
from .blocks import BYTES_PER_TOKEN, Blocks
from .journal import Call, Journal, Line
from .prompts import Prompt
from .replies import Reply

# Past these, the session that has been idle longest ends. Its next call starts a new file.
MAX_MEMORY, MAX_THREADS = 256 * 2**20, 4096
MAX_FILE_BYTES = 64 * 2**20
TAIL = 256


class Talk:
    """A prompt's messages, to compare with the threads' last prompts."""

    def __init__(self, prompt: Prompt) -> None:
        self.text = b"\0".join(prompt.messages)
        hashes = [hash(message) for message in prompt.messages]
        self.opening = hash(tuple(hashes[: prompt.opening or 1]))
        self.answered = len(hashes) > prompt.opening
        self.pairs = dict.fromkeys(pairwise(hashes))

    def mark(self, size: int, span: int) -> int:
        return hash(self.text[max(0, size - span) : size])


@dataclass(eq=False)
class Thread:
    """One agent's run of prompts, described by its last."""

    number: int
    agent: str | None
    subagent: bool
    size: int = 0
    tail: int = 0
    whole: int = 0
    opening: int = 0
    pair: tuple[int, int] | None = None
    handle: str | None = None  # by which the next prompt may name it
    prefix: int = 0
    end: float = 0

    def fit(self, prompt: Prompt, talk: Talk, start: float) -> tuple[int, int] | None:
        """How surely the prompt continues this thread."""
        if prompt.agent != self.agent:
            return None
        if prompt.follows and prompt.follows == self.handle:
            return 5, 0
        if prompt.agent:
            return 4, 0
        if start < self.end:
            return None
        if (
            talk.mark(self.size, TAIL) == self.tail
            and talk.mark(self.size, self.size) == self.whole
        ):
            return 3, self.size
        if talk.answered and talk.opening == self.opening:  # rewound, or edited in the middle
            return 2, self.pair in talk.pairs
        return (1, 0) if talk.answered and self.pair in talk.pairs else None  # its head was cut


@dataclass(eq=False)
class Session:
    name: str | None
    origin: float
    journal: Journal
    blocks: Blocks = field(default_factory=Blocks)
    threads: list[Thread] = field(default_factory=list)
    tasks: deque[int] = field(default_factory=lambda: deque(maxlen=256))


class Sessions:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[Session, None] = {}  # the last to be active comes last
        self.calls = self.files = 0

    def add(self, prompt: Prompt, reply: Reply, start: float, end: float, streamed: bool) -> None:
        counts = reply.input_tokens, reply.output_tokens, reply.cached_tokens
        if not all(0 <= (count or 0) <= MAX_TOKENS for count in counts):
            raise OverflowError
        talk = Talk(prompt)
        session, thread = self._place(prompt, talk, start)
        if prompt.follows and prompt.follows == thread.handle:
            seed, parts = thread.prefix, prompt.messages
        else:
            seed, parts = hash((prompt.model, prompt.follows)), prompt.head + prompt.messages
        named = session.blocks.name(seed, parts, reply.input_tokens, reply.cached_tokens)

        size = thread.size = len(talk.text)
        thread.tail, thread.whole = talk.mark(size, TAIL), talk.mark(size, size)
        thread.opening, thread.pair = talk.opening, next(reversed(talk.pairs), None)
        thread.handle, thread.prefix, thread.end = prompt.conversation or reply.id, named.end, end
        session.tasks.extend(reply.tasks())
        self._open.pop(session, None)
        self._open[session] = None

        guess = -(-reply.output_bytes // BYTES_PER_TOKEN)
        t = round(start - session.origin, 3)

        def after(time: float) -> float:
            return round(round(time - session.origin, 3) - t, 3)

        call = Call(
            t=t,
            type="s" if streamed else "n",
            model=prompt.model[:200],
            input_tokens=named.tokens,
            output_tokens=guess if reply.output_tokens is None else reply.output_tokens,
            hash_ids=named.ids.tolist(),
            stop=reply.stop,
            api_time=after(end),
            ttft=None if reply.first_token is None else after(reply.first_token),
            cached_tokens=reply.cached_tokens,
            estimated=None in counts[:2],
        )
        try:
            first = not session.journal.size
            session.journal.append(Line(1, thread.number, thread.subagent, call))
            self.calls, self.files = self.calls + 1, self.files + first
        finally:
            self._trim(session)

    def close_oldest(self) -> None:
        self._close(next(iter(self._open)))

    def __len__(self) -> int:
        return len(self._open)

    def _place(self, prompt: Prompt, talk: Talk, start: float) -> tuple[Session, Thread]:
        sessions = [session for session in reversed(self._open) if session.name == prompt.session]
        fits = [
            (fit, session, thread)
            for session in sessions
            for thread in session.threads
            if (fit := thread.fit(prompt, talk, start))
        ]
        if fits:
            return max(fits, key=lambda entry: entry[0])[1:]
        parent = next((s for s in sessions if not prompt.texts.isdisjoint(s.tasks)), None)
        if not prompt.session:  # it may still be a fork of a conversation that is busy
            sessions = [
                session
                for session in sessions
                if talk.answered and any(t.opening == talk.opening for t in session.threads)
            ]
        new = Session(prompt.session, start, Journal(self._folder))
        session = parent or next(iter(sessions), new)
        thread = Thread(len(session.threads), prompt.agent, bool(parent or prompt.agent))
        session.threads.append(thread)
        return session, thread

    def _trim(self, active: Session) -> None:
        if active.journal.size > MAX_FILE_BYTES:
            self._close(active)
        while (
            sum(session.blocks.memory for session in self._open) > MAX_MEMORY
            or sum(len(session.threads) for session in self._open) > MAX_THREADS
        ):
            self.close_oldest()

    def _close(self, session: Session) -> None:
        del self._open[session]
        session.journal.finish()
