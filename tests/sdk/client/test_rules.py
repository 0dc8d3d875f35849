"""Hypothesis drives a session's rules against a model of its workers."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inferd.ipc.datainfo import spans_of
from inferd.ipc.messages import EngineInfo, Op, Opened
from inferd.ipc.window import MAX_BYTES, Window
from inferd.sdk import (
    Cancelled,
    DeadlineExceeded,
    InferdError,
    LoadFailed,
    PluginError,
    ServiceDead,
)
from inferd.sdk._client import call as do
from inferd.sdk._client.call import Call
from inferd.sdk._client.state import SessionRules, State

DATA = spans_of(b"")
picks = st.integers(0, 3)


class Worker:
    def __init__(self):
        self.has = []  # calls that it may read
        self.cancelled = set()
        self.windows = {}  # of its streams
        self.options = set()
        self.prepared = False


class Session(RuleBasedStateMachine):
    @initialize(stateless=st.booleans(), latest_only=st.booleans())
    def begin(self, stateless, latest_only):
        info = EngineInfo("p", 1, stateless, False, (), (), "")
        self.opened = Opened(1, "e", "", b"", 3, False, info)
        self.rules, self.latest_only = SessionRules("e", DATA, latest_only), latest_only
        self.now, self.asking, self.worker = 0.0, False, None
        self.calls, self.endings, self.returned, self.left_behind = [], {}, set(), set()
        self.options, self.ever_sent = set(), set()
        self.unheard_loss, self.delivered, self.heard_at = False, {}, {}
        self.start(Op.PROCESS, math.inf)
        self.introduce()
        self.answer(0, False)

    def act(self):
        while self.rules.actions:
            match self.rules.actions.popleft():
                case do.Open():
                    assert not self.worker
                    self.asking = True
                case do.Send(call):
                    self.on_send(call)
                case do.Cancel(call) if self.worker:
                    self.worker.cancelled.add(call)
                case do.Deliver(call, number):
                    assert call not in self.endings
                    assert number == self.delivered.get(call, 0) + 1
                    self.delivered[call] = number
                case do.Credit(call, taken):
                    window = self.worker.windows[call]
                    assert window.taken < taken <= self.delivered[call]
                    self.heard_at[call] = self.now if window.full else self.heard_at[call]
                    window.on_taken(taken)
                case do.End(call, outcome):
                    if call in self.delivered and isinstance(outcome, DeadlineExceeded):
                        assert not self.worker.windows[call].full
                        assert self.now >= self.heard_at[call] + call.timeout
                    assert call not in self.endings
                    self.endings[call] = outcome
                    self.unheard_loss &= not (call.loss and isinstance(outcome, InferdError))
                case do.Return(call):
                    assert call not in self.returned | self.left_behind
                    assert not self.worker or call not in self.worker.has
                    self.returned.add(call)
                case do.HangUp(calls):
                    assert set(self.worker.has) <= set(calls)
                    self.left_behind.update(calls)
                    self.unheard_loss |= self.worker.prepared and not self.opened.info.stateless
                    self.worker = None

    def on_send(self, call):
        assert call not in self.endings and call not in self.returned
        assert call not in self.delivered
        if call.op in (Op.PROCESS, Op.STREAM):
            assert self.worker.prepared and self.worker.options >= self.options
            assert not self.unheard_loss
        if call.op is Op.PROCESS:
            assert not (self.latest_only and any(c.op is Op.PROCESS for c in self.worker.has))
        self.worker.has.append(call)
        self.ever_sent.add(call)

    def new_call(self, op, timeout, option=0):
        call = Call(next(self.rules.ids), op, option, DATA, DATA, timeout, self.now + timeout)
        self.calls.append(call)
        return call

    @rule(
        op=st.sampled_from([Op.PROCESS, Op.PROCESS, Op.STREAM, Op.STREAM, Op.SET_OPTION]),
        timeout=st.sampled_from([1, math.inf]),
    )
    def start(self, op, timeout):
        call = self.new_call(op, timeout, len(self.calls) % 2)
        refusal = self.rules.start(call)
        self.act()
        assert self.endings.get(call) is refusal

    @rule()
    def interrupt_before_the_start(self):
        self.rules.withdraw(call := self.new_call(Op.PROCESS, 1))
        self.act()
        assert isinstance(self.endings[call], Cancelled)

    @precondition(lambda self: self.rules.room > 0)
    @rule()
    def send_directly(self):
        call = self.new_call(Op.PROCESS, 1)
        self.on_send(call)
        self.rules.on_sent(call)
        self.act()

    @rule(pick=picks)
    def withdraw(self, pick):
        call = self.calls[-1 - pick % len(self.calls)]
        if call is not self.rules.release:
            self.rules.withdraw(call)
            self.act()

    @rule()
    def time_passes(self):
        self.now += 1
        self.rules.on_time(self.now)
        self.act()
        assert self.rules.next_deadline > self.now

    @precondition(lambda self: self.asking and self.rules.state is State.OPENING)
    @rule()
    def introduce(self):
        self.asking, self.worker = False, Worker()
        self.rules.on_opened(self.opened)
        self.act()

    @precondition(lambda self: self.worker and self.worker.has)
    @rule(pick=picks, fails=st.sampled_from([False] * 5 + [True]))
    def answer(self, pick, fails):
        worker = self.worker
        call = worker.has.pop(0)
        outcome = PluginError("no") if fails else b""
        if call in worker.cancelled and pick:
            outcome = Cancelled("dropped")
        elif not fails and call.op is Op.SET_OPTION:
            worker.options.add(call.option)
            self.options.add(call.option)
        self.rules.on_reply(call.id, outcome)
        worker.prepared |= self.rules.state is State.READY
        self.act()

    @precondition(lambda self: self.worker and any(c.op is Op.STREAM for c in self.worker.has))
    @rule(size=st.sampled_from([0, MAX_BYTES]))
    def send_chunk(self, size):
        call = next(call for call in self.worker.has if call.op is Op.STREAM)
        window, chunk = self.worker.windows.setdefault(call, Window()), ((None, 0, size),)
        if not window.full:
            window.on_sent(chunk)
            self.heard_at[call] = self.now
            self.rules.on_chunk(call.id, chunk, self.now)
            self.act()
            assert call in self.endings or self.delivered[call] == window.sent

    @precondition(lambda self: self.delivered)
    @rule(pick=picks)
    def read_chunks(self, pick):
        call = [*self.delivered][-1 - pick % len(self.delivered)]
        self.rules.on_taken(call.id, self.delivered[call], self.now)
        self.act()

    @precondition(lambda self: self.worker)
    @rule(how=st.sampled_from(["bye", "death", "death in a call", "server"]))
    def lose_worker(self, how):
        running = self.worker.has[0] if self.worker.has and how == "death in a call" else None
        if how == "server":
            self.rules.on_server_dead(ServiceDead("gone"))
        else:
            self.worker.has.clear()
            if how == "bye":
                self.rules.on_bye("a reload")
            else:
                self.rules.on_worker_dead("died", running.id if running else 0)
        self.act()
        assert running not in self.calls or running in self.endings

    @precondition(lambda self: self.rules.state is State.OPENING)
    @rule()
    def refuse(self):
        self.rules.on_failure(LoadFailed("no"))
        self.act()

    @precondition(lambda self: len(self.calls) > 6)
    @rule(timeout=st.sampled_from([1, math.inf]))
    def close(self, timeout):
        self.rules.close(self.new_call(Op.RELEASE, timeout))
        self.act()

    @invariant()
    def no_call_is_forgotten(self):
        waiting = [call for call in self.calls if call not in self.endings]
        assert not waiting or self.rules.state is State.OPENING or self.worker.has

    @invariant()
    def each_stage_is_true(self):
        for call in self.calls:
            assert call.ended == (call in self.endings)
            assert call.sent == bool(self.worker and call in self.worker.has)

    @invariant()
    def only_its_reader_stops_a_streams_clock(self):
        for call in self.delivered.keys() - self.endings.keys():
            assert self.worker.windows[call].full or call.deadline <= self.now + call.timeout

    def teardown(self):
        if hasattr(self, "rules"):
            self.rules.abort()
            self.act()
            assert set(self.endings) == set(self.calls) <= self.returned | self.left_behind
            assert self.ever_sent <= self.returned | self.left_behind


TestSession = Session.TestCase
TestSession.settings = settings(max_examples=150, stateful_step_count=40)
