"""A server and a worker that do what a step says. They refuse what the real ones refuse, and
steps that the real ones could not take."""

from collections import Counter

from inferd.ipc import errors
from inferd.ipc import messages as m
from tests.sdk.failures.clients import HANG_UP, HURRY

MAX_IN_FLIGHT = 3


class Script:
    def __init__(self, client, traits):
        self._client, self._traits = client, traits
        self._question = self._latest_question = self._session = None
        self._unanswered, self._cancelled, self._prepared = {}, set(), False
        self._in_full = "in full" in traits
        self._scale, self._chunks = 1.0, Counter()

    def do(self, event):
        client = self._client
        match event.split():
            case ["call" | "hurry" | "stream" | "cancel" | "set" as verb, name]:
                client.obey(verb, name)
            case ["close"]:
                client.obey("close", "release")
            case ["time", "passes"]:
                client.pass_time(HURRY + 1)
            case ["some", "time", "passes"]:
                client.pass_time(HURRY * 2 // 3)
            case ["chunk", name]:
                self._chunks[name] += 1
                client.tell(m.Chunk(self._unanswered[name], [b"x"]))
            case ["opened", *rescaled]:
                self._scale *= 2 if rescaled else 1
                self._open()
            case ["refused"]:
                failure = m.Failure.of(errors.LoadFailed("it does not load"))
                client.tell(m.Refused(self._take_question(), failure))
            case ["answer", name]:
                self._prepared |= name == "prepare"
                client.tell(m.Reply(self._unanswered.pop(name), [b""]))
            case ["fail", name]:
                self._fail(name, errors.PluginError("it failed"))
            case ["drop", name]:
                assert name in self._cancelled
                self._fail(name, errors.Cancelled("the call was cancelled"))
            case ["stray", "answer"]:
                client.tell(m.Reply(999, [b""]))
            case ["bye"]:
                assert self._session
                client.tell(m.Bye("reload"))
            case ["death", *running]:
                call = (self._session, self._unanswered[running[-1]]) if running else ()
                client.tell(m.Lost([self._session], "engine", "was killed", True, *call))
            case ["expelled"]:
                client.tell(m.Lost([self._session], "engine", "it broke a rule", False))
            case ["server", "dies"]:
                self._question = None
                client.end_server()
            case ["old", "links", "close"]:
                client.close_old_links()
            case _:
                raise ValueError(event)

    def listen(self):
        """What the client has sent, in the table's words."""
        return [self._take(message) for message in self._client.listen()]

    def _take(self, message):
        match message:
            case m.Open(id):
                assert (self._question, self._session) == (None, None)
                assert id > (self._latest_question or 0)
                self._question = self._latest_question = id
                return "open"
            case m.Call():
                return f"send {self._accept(message)}"
            case m.Cancel(id, abandoned):
                self._cancelled.add(name := self._name(id))
                return f"abandon {name}" if abandoned and self._in_full else f"cancel {name}"
            case m.Credit(id, taken):
                assert taken == self._chunks[self._name(id)]
                return f"credit {self._name(id)}"
        assert message == HANG_UP
        assert self._session
        self._session, self._prepared = None, False
        self._unanswered, self._cancelled = {}, set()
        return HANG_UP

    def _name(self, id):
        (name,) = (name for name, each in self._unanswered.items() if each == id)
        return name

    def _accept(self, call):
        assert self._session
        assert call.id > 0
        assert call.id not in self._unanswered.values()
        assert self._prepared != (call.op is m.Op.PREPARE)
        assert len(self._unanswered) < MAX_IN_FLIGHT + (call.op is m.Op.RELEASE)
        is_request = call.op in (m.Op.PROCESS, m.Op.STREAM)
        name = chr(call.option) if is_request else call.option or call.op.name.lower()
        assert name not in self._unanswered
        self._unanswered[name] = call.id
        return f"{name} after {call.superseded}" if call.superseded and self._in_full else name

    def _take_question(self):
        question, self._question = self._question, None
        assert question
        return question

    def _open(self):
        self._session = self._take_question()
        inputs = (m.TensorSpec("x", "int8", (1,), self._scale),)
        stateless, asynchronous = "stateless" in self._traits, "asynchronous" in self._traits
        info = m.EngineInfo("plugin", 1, stateless, asynchronous, inputs, (), "")
        self._client.tell(m.Opened(self._session, "engine", "", b"", MAX_IN_FLIGHT, False, info))

    def _fail(self, name, error):
        self._client.tell(m.Reply(self._unanswered.pop(name), [], m.Failure.of(error)))
