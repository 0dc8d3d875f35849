"""Which backend runs each operator: the one with the highest score that also loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inferd.ipc.errors import LoadFailed
from inferd.runtime.config.tables import suggest
from inferd.runtime.loader.registry import Registry, describe
from inferd.runtime.shared.log import TRACE, log
from inferd.sdk.kinds import Backend, Graph, Layers, Node, Target

LAYERS = "layers"  # what layers plugins are called among the backends
LAYERS_SCORE = 100


class Heuristics:
    """Scores from the configuration. Case and underscores in an operator's name do not count."""

    def __init__(self, table: Mapping[str, int], backends: Sequence[str]) -> None:
        self._scores: dict[str, tuple[str, int]] = {}
        self._unused = dict.fromkeys(table)
        for key, score in table.items():
            words = key.split("::")
            if len(words) < 3 or words[0] != "heuristic" or not all(words):
                raise LoadFailed(f"{key!r} is not like heuristic::backend::operator[::layout]")
            if _plain(words[1]) not in map(_plain, backends):
                raise LoadFailed(f"{key!r} names no backend; {suggest(words[1], backends)}")
            self._scores[_plain(key)] = key, score

    def override(self, backend: str, node: Node) -> tuple[str, int] | None:
        """The most specific key that fits, and its score."""
        if not self._scores:
            return None
        forms = [f"{node.operator}::{node.layout}", node.operator]
        forms += [] if node.custom and backend != LAYERS else [f"*::{node.layout}", "*"]
        keys = [_plain(f"heuristic::{backend}::{form}") for form in forms]
        fitting = [self._scores[key] for key in keys if key in self._scores]
        for key, _ in fitting:
            self._unused.pop(key, None)
        return fitting[0] if fitting else None

    @property
    def unused(self) -> list[str]:
        return list(self._unused)


def _plain(text: str) -> str:
    return text.lower().replace("_", "")


@dataclass
class Assignment:
    """What the backends offer for one node, and who got it."""

    node: Node
    scores: dict[str, int]
    overrides: dict[str, str]
    backend: str = ""


class BackendChoice:
    """A backend's libraries are imported only if it wins something."""

    def __init__(
        self, graph: Graph, target: Target, registry: Registry, heuristics: Mapping[str, int]
    ) -> None:
        self.backends: dict[str, Backend] = {}
        self.layers: dict[str, Layers] = {}
        self.notes: list[str] = []
        self._graph, self._target, self._registry = graph, target, registry
        self._devices = {"cpu", target.device.declaration.name}
        self._heuristics = Heuristics(heuristics, [*registry.names(Backend.kind), LAYERS])
        for operator in dict.fromkeys(node.operator for node in graph.nodes if node.custom):
            self._consider_layers(operator)
        for name in registry.names(Backend.kind):
            self._consider_backend(name)

    def assign(self, whole: bool) -> list[Assignment]:
        """With `whole`, one backend gets every node: the one with the highest sum."""
        assignments = [self._score(node) for node in self._graph.nodes]
        for each in assignments:  # before any backend is started for the operators in front of it
            if not each.scores:
                raise self.failure(f"no backend can run {each.node.operator}")
        for group in [assignments] if whole and assignments else ([each] for each in assignments):
            backend = self._best(group, whole)
            for each in group:
                each.backend = backend
                log.log(TRACE, "%r goes to %s: %s", each.node.name, backend, each.scores)
        self.notes += [f"{key} changes no score of this model" for key in self._heuristics.unused]
        return assignments

    def first_backend(self) -> str:
        """For a model with no operators."""
        return self._best([], whole=True)

    def failure(self, problem: str) -> LoadFailed:
        return LoadFailed("; ".join([problem, *self.notes]))

    def _consider_layers(self, operator: str) -> None:
        if not self._registry.offers(Layers.kind, operator):
            self.notes.append(f"no layers plugin is named after the custom operator {operator!r}")
            return
        try:
            cls = self._registry.plugin(Layers, operator)
            if self._devices.isdisjoint(cls.devices):
                devices = " or ".join(map(repr, cls.devices))
                self.notes.append(f"the operator {operator!r} needs the `device` {devices}")
                return
            self._registry.initialise(cls)
            self.layers[operator] = cls()
        except LoadFailed as error:
            self._pass_over(str(error))

    def _consider_backend(self, name: str) -> None:
        try:
            cls = self._registry.plugin(Backend, name)
            if self._graph.framework in cls.frameworks and self._devices & set(cls.devices):
                self.backends[name] = cls()
        except Exception as error:
            self._pass_over(describe(error))

    def _score(self, node: Node) -> Assignment:
        scored = Assignment(node, {}, {})
        if node.custom and node.operator in self.layers:
            scored.scores[LAYERS] = LAYERS_SCORE
        for name, backend in list(self.backends.items()):
            try:
                if (score := backend.score(node, self._target)) is not None:
                    scored.scores[name] = int(score)
            except Exception as error:
                del self.backends[name]
                self._pass_over(f"the backend {name!r} cannot score: {describe(error)}")
        for name in scored.scores:
            if override := self._heuristics.override(name, node):
                scored.overrides[name], scored.scores[name] = override
        return scored

    def _best(self, group: Sequence[Assignment], whole: bool) -> str:
        """A tie goes to a layers plugin, then to a built-in backend."""
        names = [*([] if whole else [LAYERS]), *self.backends]
        able = [name for name in names if all(name in each.scores for each in group)]
        for name in sorted(able, key=lambda name: -sum(each.scores[name] for each in group)):
            try:
                if name != LAYERS:
                    self._registry.initialise(type(self.backends[name]))
                return name
            except LoadFailed as error:
                del self.backends[name]
                self._pass_over(str(error))
        raise self.failure(f"no backend can run {'all of it' if whole else group[0].node.operator}")

    def _pass_over(self, reason: str) -> None:
        log.warning("%s", reason)
        self.notes.append(reason)
