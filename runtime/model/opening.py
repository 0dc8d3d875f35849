"""From a model file to a `Model`: read, rewrite, choose, cut and load."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from inferd.ipc.errors import LoadFailed
from inferd.runtime.config.declarations import device_of, installed
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.tables import suggest
from inferd.runtime.loader.registry import Registry
from inferd.runtime.model.choice import LAYERS, Assignment, BackendChoice
from inferd.runtime.model.feedback import FedBack
from inferd.runtime.model.mapped import release_pages
from inferd.runtime.model.pipeline import Pipeline
from inferd.runtime.model.runs import Audience, Part
from inferd.runtime.model.surplus import trim_heap
from inferd.runtime.shared.control import Load
from inferd.runtime.shared.log import TRACE, log
from inferd.runtime.shared.memory_files import blank, path_of
from inferd.sdk.kinds import Device, Framework, Graph, Kernel, Node, Target, Tensor
from inferd.sdk.plugin import Model, Placement, Plan

_STATES = {
    "keep": "each session's variables outlive its requests",
    "reset": "its variables start afresh in each request",
}


def open_model(
    order: Load,
    accepted: Path,
    registry: Registry,
    prefix: str = "",
    audience: Audience | None = None,
) -> Model:
    """`prefix` goes before the names of its layers in a dump."""
    target = _target(order, registry)
    try:
        with ExitStack() as files:
            model = _open(target, accepted, registry, order.engine, prefix, audience, files)
            weakref.finalize(model, files.pop_all().close)
            release_pages(accepted)
            trim_heap()  # of what loading has needed
            return FedBack(model, order.engine) if order.engine.feedback else model
    except LoadFailed as error:
        raise LoadFailed(f"cannot load {target.source}: {error}") from None


def _target(order: Load, registry: Registry) -> Target:
    engine, cache = order.engine, order.service.cache_dir
    assert engine.model is not None
    manifest = installed().declared
    settings = {key: each.unset for key, each in manifest.settings.items()} | engine.declared
    return Target(
        engine=order.name,
        source=Path(engine.model),
        device=registry.find(Device, device_of(engine)),
        service_dir=Path(order.folder),
        find=registry.find,
        threads=engine.threads,
        cache_dir=Path(cache) if cache else None,
        settings=settings,
    )


def _open(
    target: Target,
    accepted: Path,
    registry: Registry,
    engine: EngineConfig,
    prefix: str,
    audience: Audience | None,
    files: ExitStack,
) -> Pipeline:
    device, suffix = target.device, target.source.suffix.lower().removeprefix(".")
    if not registry.offers(Framework.kind, suffix):
        hint = suggest(suffix, registry.names(Framework.kind))
        raise LoadFailed(f"no framework reads files that end in {target.source.suffix!r}; {hint}")
    device.open(target)
    framework = registry.find(Framework, suffix)
    if (chunks := framework.select(accepted, engine.signature)) is not None:
        accepted = _store(files, lambda file: file.writelines(chunks))
    graph = given = framework.read(accepted)
    notes = []
    if (rewritten := device.rewrite(graph, target)) is not None:
        notes.append(f"the device rewrote the model, which had {len(graph.nodes)} operators")
        graph = framework.read(_store(files, lambda file: file.write(rewritten)))
        graph.input_names, graph.output_names = given.input_names, given.output_names
    choice = BackendChoice(graph, target, registry, engine.heuristics)
    runs = _runs(choice.assign(whole=type(framework).cut is Framework.cut))
    if len(runs) > 1 or (runs and runs[0][0].backend == LAYERS):
        parts = list(_cut(graph, runs, framework, choice, target, files))
    else:
        name = runs[0][0].backend if runs else choice.first_backend()
        parts = [Part(name, graph, _loader(name, graph, choice, target), whole=True)]
    for part in parts:
        part.estimate = partial(device.estimate, graph, part.graph)
    placements = [
        Placement(b.node.name, b.node.operator, b.node.layout, at, b.backend, b.scores, b.overrides)
        for at, run in enumerate(runs)
        for b in run
    ]
    state = None
    remembering = any(each.stateful for each in choice.layers.values())
    if graph.stateful or remembering:
        state = engine.state or ("reset" if given.resets and not remembering else "keep")
        notes.append(f'state = "{state}"{"" if engine.state else ", by default"}: {_STATES[state]}')
    plan = Plan(graph.framework, device.declaration.name, placements, notes + choice.notes)
    return Pipeline(graph, parts, plan, state, device.allocator(graph.framework), prefix, audience)


def _runs(assignments: Sequence[Assignment]) -> list[list[Assignment]]:
    """Neighbours with the same backend. Each node of a layers plugin stands alone."""
    runs: list[list[Assignment]] = []
    for each in assignments:
        if not runs or each.backend == LAYERS or each.backend != runs[-1][0].backend:
            runs.append([])
        runs[-1].append(each)
    return runs


def _cut(
    graph: Graph,
    runs: list[list[Assignment]],
    framework: Framework,
    choice: BackendChoice,
    target: Target,
    files: ExitStack,
) -> Iterator[Part]:
    last_use: dict[Tensor, int] = {}
    for at, run in enumerate(runs):
        for tensor in _read_by([each.node for each in run]):
            if tensor.variable and last_use.get(tensor, at) != at:
                raise LoadFailed(f"two of its parts would share the variable {tensor.spec.name!r}")
            last_use[tensor] = at
    last_use.update(dict.fromkeys(graph.outputs, len(runs)))
    known = set(graph.inputs)
    for at, run in enumerate(runs):
        name, nodes = run[0].backend, [each.node for each in run]
        made = [tensor for node in nodes for tensor in node.outputs]
        inputs = [tensor for tensor in _read_by(nodes) if tensor in known]
        outputs = [tensor for tensor in made if last_use.get(tensor, at) > at]
        part = replace(graph, nodes=nodes, inputs=inputs, outputs=outputs)
        load: Callable[[], Kernel]
        if name == LAYERS:
            load = partial(choice.layers[nodes[0].operator].load, nodes[0], graph, target)
        else:
            part.path = _store(files, partial(framework.cut, graph, part))
            load = _loader(name, part, choice, target)
        yield Part(name, part, load, spent=[each for each in inputs if last_use[each] == at])
        known.update(made)
    for tensor in graph.outputs:
        if tensor not in known and tensor.data is None:
            raise LoadFailed(f"no operator writes its output {tensor.spec.name!r}")


def _read_by(nodes: Sequence[Node]) -> list[Tensor]:
    return list(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor))


def _loader(name: str, graph: Graph, choice: BackendChoice, target: Target) -> Callable[[], Kernel]:
    def load() -> Kernel:
        log.log(TRACE, "loading %d operators on %s", len(graph.nodes), name)
        try:
            return choice.backends[name].load(graph, target)
        except LoadFailed as error:
            if any(node.custom for node in graph.nodes):  # the notes say why it had no better home
                raise choice.failure(str(error)) from None
            raise

    return load


def _store(files: ExitStack, write: Callable[[BinaryIO], object]) -> Path:
    """A file in memory. It lasts as long as the model, whose kernels may be loaded again."""
    file = files.enter_context(blank())
    write(file)
    file.flush()
    return path_of(file.fileno())
