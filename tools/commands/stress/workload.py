"""One client process of a stress run.

It reads its plan from standard input, prints what has happened as JSON lines, and stops when its
input closes.
"""

import asyncio
import random
import re
import select
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from inferd.ipc.messages import ChannelName
from inferd.plugins.probe import CHECKSUM, ECHO
from inferd.sdk import (
    Client,
    DataInfo,
    DeadlineExceeded,
    InferdError,
    InvalidInput,
    LimitExceeded,
    ServiceDead,
    ServiceDeadEvent,
    Session,
    StateLost,
    WorkerDied,
    decode,
    encode,
)

GRACE = 10.0  # a request with no ending this long after its deadline has none
SHARING = ("first", "second", "third")  # the built-in engines that share a worker
BUILT_IN = ("probe", *SHARING)
LONGEST_STOP = 3.0  # seconds, for which the chaos stops a process
_SIZES = {0: 2, 64: 40, 4096: 15, 4097: 15, 30_000: 20, 150_000: 7, 2_000_000: 1}  # and weights


class Target(msgspec.Struct):
    engine: str
    channels: tuple[ChannelName, ...]
    cases: list[tuple[bytes, bytes]]  # requests, each with its right answer


class Plan(msgspec.Struct):
    folder: str
    built_in: bool
    seed: int
    timeout: float
    chaos: bool
    engines: list[Target] = []


class Progress(msgspec.Struct):
    """Endings, streams and deaths since the last line, by kind, and an example of each bad kind."""

    counts: dict[str, int]
    examples: dict[str, str]


def flatten(result: DataInfo) -> bytes:
    """An answer in a form that can be compared: of arrays, their elements one after another."""
    try:
        values = decode(result)
    except InvalidInput:
        return bytes(result)
    if values and all(isinstance(value, np.ndarray) for value in values):
        return b"".join(value.tobytes() for value in values)
    return encode(*values)


class Question(NamedTuple):
    data: DataInfo | bytes
    operation: int
    expected: bytes
    read: Callable[[DataInfo], bytes] = bytes


class Workload:
    def __init__(self, client: Client, plan: Plan) -> None:
        self._client = client
        self._plan = plan
        self._random = random.Random(plan.seed)
        self._noise = memoryview(self._random.randbytes(2 * max(_SIZES)))
        self._endings: list[tuple[str, str]] = []
        self._buffers = ExitStack()
        self._own = {each.engine: list(map(self._question, each.cases)) for each in plan.engines}
        self._threads = ThreadPoolExecutor(3)
        self._asyncio = asyncio.Runner()

    def run(self) -> None:
        calls = [self._one_by_one, self._burst, self._awaited, self._threaded, self._abandoned]
        prepare = partial(self._client.prepare, on_service_dead=self._on_death)
        with self._buffers, self._threads, self._asyncio:
            while not select.select([sys.stdin], [], [], 0)[0]:
                target = self._random.choice(self._plan.engines)
                channel = self._random.choice(target.channels)
                with self._ending(), prepare(target.engine, channel=channel) as session:
                    last = self._streamed if self._is_built_in(session) else self._one_by_one
                    until = time.monotonic() + self._random.uniform(0.1, 1)
                    while time.monotonic() < until:
                        self._random.choices([*calls, last], (8, 6, 2, 2, 1, 4))[0](session)
                        self._report()
                self._report()

    def _is_built_in(self, session: Session) -> bool:
        return self._plan.built_in and session.engine in BUILT_IN

    def _question(self, case: tuple[bytes, bytes]) -> Question:
        buffer = self._buffers.enter_context(self._client.alloc(len(case[0])))
        buffer.data[:] = case[0]
        return Question(buffer, 0, case[1], flatten)

    def _one_by_one(self, session: Session) -> None:
        with self._questions(session, 24) as questions:
            for question in questions:
                self._ask(session, question)

    def _burst(self, session: Session) -> None:
        with self._questions(session, self._depth(session)) as questions:
            futures = []
            for question in questions:
                with self._ending():
                    future = session.submit(question.data, operation=question.operation)
                    futures.append((question, future))
            for question, future in futures:
                with self._ending():
                    self._check(question, future.result(self._plan.timeout + GRACE))

    def _awaited(self, session: Session) -> None:
        async def ask(question: Question) -> None:
            with self._ending():
                answer = session.process_async(question.data, operation=question.operation)
                self._check(question, await asyncio.wait_for(answer, self._plan.timeout + GRACE))

        async def ask_all() -> None:
            await asyncio.gather(*map(ask, questions))

        with self._questions(session, self._depth(session)) as questions:
            self._asyncio.run(ask_all())

    def _threaded(self, session: Session) -> None:
        with self._questions(session, self._depth(session)) as questions:
            list(self._threads.map(lambda question: self._ask(session, question), questions))

    def _abandoned(self, session: Session) -> None:
        """Give up on a request, and check that its buffer comes back all the same."""
        with self._questions(session, 1) as (question,), self._ending():
            data = question.data
            with suppress(DeadlineExceeded), ExitStack() as stack:
                if isinstance(data, bytes):
                    buffer = stack.enter_context(self._client.alloc(len(data)))
                    buffer.data[:], data = data, buffer
                try:
                    self._check(question, session.process(data, 1e-4, operation=question.operation))
                finally:
                    if not data.wait_returned(self._plan.timeout + GRACE):
                        self._endings.append(("lost", "an abandoned request's buffer stayed lent"))

    def _streamed(self, session: Session) -> None:
        """Have an input come back in up to 200 chunks, and cancel half of these streams midway."""
        with self._questions(session, 1) as (question,), self._ending():
            whole = bytes(question.data)
            length = len(whole) // self._random.choice((1, 5, 200)) + 1
            wanted = self._random.choice((None, self._random.randint(0, len(whole) // length)))
            expected, got = whole if wanted is None else whole[: wanted * length], bytearray()
            with session.process_stream(question.data, operation=length) as stream:
                try:
                    for chunk in islice(stream, wanted):
                        with chunk:
                            got += chunk.data
                except InferdError:
                    if not whole.startswith(got):  # as it would not if it had been sent again
                        self._compare(bytes(got), whole[: len(got)])
                    raise
            if wanted is None or got != expected:  # the start of an answer is no right answer
                self._compare(bytes(got), expected)
            self._endings.append(("whole" if wanted is None else "cancelled", ""))
            data = question.data
            if isinstance(data, DataInfo) and not data.wait_returned(self._plan.timeout + GRACE):
                self._endings.append(("lost", "a stream's buffer stayed lent"))

    def _depth(self, session: Session) -> int:
        return self._random.randint(1, min(session.max_in_flight, 16))

    @contextmanager
    def _questions(self, session: Session, count: int) -> Iterator[list[Question]]:
        with ExitStack() as stack:
            if self._is_built_in(session):
                yield [self._invent(stack) for _ in range(count)]
            else:
                yield self._random.choices(self._own[session.engine], k=count)

    def _invent(self, stack: ExitStack) -> Question:
        (size,) = self._random.choices(tuple(_SIZES), tuple(_SIZES.values()))
        start = self._random.randrange(max(_SIZES))
        content = bytes(self._noise[start : start + size])
        data: DataInfo | bytes = content
        if self._random.random() < 0.6:
            data = stack.enter_context(self._client.alloc(size))
            data.data[:] = content
        if self._random.random() < 0.5:
            return Question(data, ECHO, content)
        return Question(data, CHECKSUM, zlib.crc32(content).to_bytes(4, "little"))

    def _ask(self, session: Session, question: Question) -> None:
        with self._ending():
            self._check(question, session.process(question.data, operation=question.operation))

    def _check(self, question: Question, result: DataInfo) -> None:
        with result:
            self._compare(question.read(result), question.expected)

    def _compare(self, got: bytes, expected: bytes) -> None:
        self._endings.append(("right", "") if got == expected else ("wrong", differ(got, expected)))

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            self._endings.append(("lost", str(error) or "a request outlived its deadline"))
        except InferdError as error:
            kind = "interrupted" if self._plan.chaos and self._is_planned(error) else "failed"
            self._endings.append((kind, f"{type(error).__name__}: {error}"))

    def _is_planned(self, error: InferdError) -> bool:
        """A request must not fail for the fault of another engine in its worker."""
        if isinstance(error, LimitExceeded):  # a tight budget explains no client's own limit
            return self._plan.built_in and "there is no room" in str(error)
        if "because of engine" in str(error) and "while it ran" in str(error):
            return False
        return isinstance(error, WorkerDied | ServiceDead | StateLost)

    def _on_death(self, event: ServiceDeadEvent) -> None:
        if event.scope == "worker":
            crashed = self._plan.built_in and event.engine in SHARING
            squeezed = self._plan.built_in and "of the setting `memory`" in event.cause
            planned = self._plan.chaos and (squeezed or chaos_explains(event.cause, crashed))
            self._endings.append(("death" if planned else "failed", event.cause))

    def _report(self) -> None:
        endings, self._endings = self._endings, []
        progress = Progress(Counter(kind for kind, _ in endings), dict(endings))
        print(msgspec.json.encode(progress).decode(), flush=True)


def chaos_explains(death: str, is_crashed: bool = False) -> bool:
    """A stopped worker may seem hung, and a stopped client may miss a worker's goodbye.

    The server also ends a worker if the store was damaged while it loaded. `is_crashed` says
    whether the chaos sends SIGSEGV to that engine's worker.
    """
    death = death.partition(" because of engine ")[0]
    if is_crashed and death.endswith("' was killed by SIGSEGV"):
        return True
    if "stored files that were being damaged" in death:
        return True
    if hung := re.search(r"' hung for (\S+) s", death):
        return float(hung[1]) <= LONGEST_STOP
    return death.endswith(("' was killed by SIGKILL", "' exited with status 0", "' ended"))


def differ(got: bytes, expected: bytes) -> str:
    if len(got) != len(expected):
        return f"{len(got)} bytes came where {len(expected)} were expected"
    first = int(np.argmax(np.frombuffer(got, np.uint8) != np.frombuffer(expected, np.uint8)))
    return f"byte {first} is {got[first]}, and {expected[first]} was expected"


def main() -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=Plan)
    with Client(plan.folder, timeout=plan.timeout) as client:
        Workload(client, plan).run()
