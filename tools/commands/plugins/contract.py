"""What every algorithm plugin must do, tried from outside as a client would.

Each rule is a method whose docstring states it. A rule is broken by a `Breach`, by an error that
reaches it, or by the death of the worker.
"""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any, Literal

import numpy as np
import psutil
from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc.messages import ChannelName
from inferd.sdk import (
    Client,
    DataInfo,
    InferdError,
    InvalidInput,
    LimitExceeded,
    PluginError,
    Session,
    TensorSpec,
    decode,
    encode,
)
from inferd.sdk.vision import to_frame
from inferd.tools.commands.common.inputs import made_up, read_request

ROUNDS = 8
CHUNKS = 8  # that are read of a stream, which may have no end
SETTLE_TIME = 3.0

_REFUSALS = (InvalidInput, LimitExceeded, PluginError)


class Verdict(Struct):
    rule: str
    outcome: Literal["ok", "failed", "skipped"]
    detail: str = ""


class Breach(Exception):
    pass


class Skip(Exception):
    pass


class Contract:
    def __init__(self, client: Client, engine: str, inputs: Sequence[str], data: bytes) -> None:
        self._client, self._engine, self._inputs, self._data = client, engine, inputs, data
        self._sample: bytes | None = None
        self._others: list[bytes] = []
        self._first_answer = b""
        self._only_streams = False

    def run(self) -> Iterator[Verdict]:
        yield (loaded := self._judge(self.loads))
        if loaded.outcome == "ok":
            yield self._judge(self.answers)
            yield self._judge(self.answers_all)
            yield self._judge(self.keeps_results)
            yield self._judge(self.leaks_nothing)
            yield self._judge(self.is_stateless)
            yield self._judge(self.survives_bad_input)
            yield self._judge(self.survives_options)

    def loads(self) -> None:
        """loads, and prepares a session"""
        with self._session():
            pass

    def answers(self) -> None:
        """answers a request on both channels"""
        with self._session() as session:
            samples, refusals = self._samples(session), []
            for sample in samples:
                try:
                    self._first_answer = self._ask(session, sample)
                except _REFUSALS as error:
                    if self._inputs:
                        raise
                    refusals.append(error)
                else:
                    break
            else:
                raise Breach(f"it refuses made-up input; give some with --input ({refusals[0]})")
        self._sample, self._others = sample, [_altered(sample), *samples]
        with self._session("lane") as session:
            self._ask(session, sample)

    def answers_all(self) -> None:
        """answers every request when several sessions have some in flight"""
        with self._session() as one, self._session() as two:
            for _ in range(ROUNDS):
                if self._only_streams:
                    with ThreadPoolExecutor() as threads:
                        list(threads.map(self._ask, (one, two), [self._request()] * 2))
                    continue
                futures = [session.submit(self._request()) for session in (one, two)]
                for future in futures:
                    future.result().free()

    def keeps_results(self) -> None:
        """leaves a result alone once it has answered"""
        with self._session() as session, self._answer(session, self._request()) as results:
            before = [*map(_contents, results)]
            self._disturb(session)
            if [*map(_contents, results)] != before:
                raise Breach("a later request changed it; allocate each result afresh")

    def leaks_nothing(self) -> None:
        """gives back a session's files and threads when it ends"""
        counts = []
        for _ in range(3):  # the first rounds fill caches and thread pools
            for _ in range(ROUNDS):
                with self._session("lane") as session:
                    self._ask(session, self._request())
            counts.append(self._holdings())

        def growth() -> str:
            pairs = zip(("descriptors", "threads"), *counts[:2], self._holdings(), strict=True)
            grown = [
                f"{c - b} {what}" for what, a, b, c in pairs if min(b - a, c - b) >= ROUNDS // 2
            ]
            return " and ".join(grown)

        if not _eventually(lambda: not growth()):
            raise Breach(f"{ROUNDS} sessions left {growth()} behind; free them in `release`")

    def is_stateless(self) -> None:
        """is stateless if it says so"""
        with self._session() as session:
            if not session.info.stateless:
                raise Skip("it does not say so")
            self._disturb(session)
            later = self._ask(session, self._request())
        if later == self._first_answer:
            return
        # Either it has state, or its answers differ anyway. A new worker tells which.
        worker = self._worker()
        os.kill(worker, signal.SIGKILL)
        _eventually(lambda: worker not in self._workers())
        with self._session() as session:
            if self._ask(session, self._request()) != self._first_answer:
                raise Skip("its answers differ from one worker to the next")
        raise Breach("its answer depends on earlier requests; set `stateless = False`")

    def survives_bad_input(self) -> str:
        """survives input that it does not expect"""
        noise = random.Random(0).randbytes(2**20)
        odd = [encode(), encode(None), encode("text", -1), encode(np.zeros((0, 3), "float16"))]
        raised = set()
        with self._session() as session:
            for data in (b"", noise[:7], noise, (self._sample or b"")[:-1], *odd):
                try:
                    self._ask(session, data)
                except _REFUSALS as error:
                    if isinstance(error, PluginError) and error.origin != "PluginError":
                        raised.add(error.origin)
            if self._sample is not None:
                self._ask(session, self._sample)
        return f"InvalidInput would say more than {', '.join(sorted(raised))}" if raised else ""

    def survives_options(self) -> None:
        """survives options that it does not know"""
        with self._session() as session:
            for option in (2**31 - 1, "no-such-option"):
                with suppress(*_REFUSALS):
                    session.set_option(option, b"\xff")
                with suppress(*_REFUSALS):
                    session.get_option(option).free()

    def _judge(self, rule: Callable[[], str | None]) -> Verdict:
        text = rule.__doc__ or rule.__name__
        try:
            return Verdict(text, "ok", rule() or "")
        except Skip as reason:
            return Verdict(text, "skipped", str(reason))
        except (Breach, InferdError) as error:
            return Verdict(text, "failed", str(error))

    @contextmanager
    def _session(self, channel: ChannelName = "zmq") -> Iterator[Session]:
        """A stateless plugin's requests are sent again after a death, which must not hide it."""
        with self._client.prepare(self._engine, self._data, channel=channel) as session:
            before = set(self._workers())
            yield session
        if not before <= set(self._workers()):
            raise Breach("its worker died")

    @contextmanager
    def _answer(self, session: Session, data: bytes) -> Iterator[list[DataInfo]]:
        """Its one result or, if the plugin only streams, its first chunks."""
        with ExitStack() as stack:
            if not self._only_streams:
                try:
                    results = [stack.enter_context(session.process(data))]
                except InvalidInput as error:
                    if "only streams" not in str(error):
                        raise
                    self._only_streams = True
            if self._only_streams:
                with session.process_stream(data) as stream:
                    results = [*map(stack.enter_context, islice(stream, CHUNKS))]
            yield results

    def _ask(self, session: Session, data: bytes) -> bytes:
        with self._answer(session, data) as results:
            return b"".join(map(_contents, results))

    def _samples(self, session: Session) -> list[bytes]:
        if self._inputs:
            with read_request(session, self._inputs) as request:
                return [_contents(request)]
        if session.inputs:
            return [encode(*map(_guess, session.inputs))]
        values = (*(np.ones(16, dtype) for dtype in ("float32", "int16", "uint8")), "some text", 1)
        frame = to_frame(np.zeros((64, 64, 3), "uint8"))
        return [*map(encode, values), b"some text", bytes(2**16), b"", encode(*frame.values())]

    def _request(self) -> bytes:
        if self._sample is None:
            raise Skip("it needs a request that the plugin answers")
        return self._sample

    def _disturb(self, session: Session) -> None:
        for other in self._others:
            with suppress(*_REFUSALS):
                self._ask(session, other)

    def _workers(self) -> list[int]:
        workers = self._client.status()["engines"][self._engine]["workers"]
        return [worker["pid"] for worker in workers if worker["state"] == "ready"]

    def _worker(self) -> int:
        if not (workers := self._workers()):
            raise Breach("its worker is gone")
        return workers[0]

    def _holdings(self) -> tuple[int, int]:
        process = psutil.Process(self._worker())
        return process.num_fds(), process.num_threads()


def _guess(spec: TensorSpec) -> NDArray[Any]:
    """Any answer will do, so digits stand for text, and a scalar for an unknown shape."""
    dtype = "uint8" if spec.dtype in ("bytes", "str") else spec.dtype
    numbers = TensorSpec(spec.name, dtype, spec.shape or ())
    return made_up(numbers, np.random.default_rng(0)).astype(spec.dtype)


def _contents(data: DataInfo) -> bytes:
    """With the arrays that encoded values only refer to."""
    try:
        return encode(*decode(data))
    except InvalidInput:
        return bytes(data)


def _altered(sample: bytes) -> bytes:
    """A request of the same form with other values."""
    try:
        values: Sequence[Any] = decode(sample)
    except InvalidInput:
        return sample[:-1] + bytes(byte ^ 1 for byte in sample[-1:])
    numeric = (isinstance(value, np.ndarray) and value.dtype.kind in "iuf" for value in values)
    return encode(
        *(value + 1 if number else value for value, number in zip(values, numeric, strict=True))
    )


def _eventually(condition: Callable[[], bool]) -> bool:
    give_up = time.monotonic() + SETTLE_TIME
    while not (holds := condition()) and time.monotonic() < give_up:
        time.sleep(0.02)
    return holds
