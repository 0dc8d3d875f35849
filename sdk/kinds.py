"""The six kinds of plugin beside algorithms. Each is loaded when a worker first needs it.

    jit         compiles files to files
    device      says whether it is present, and may rewrite a model for itself
    layers      runs one operator that models name as custom
    backend     runs operators, and says how well with a score for each
    framework   reads a model format into a `Graph`, and writes parts of one
    deployment  packages a compiled model

A model is opened in five steps. Its framework reads it, its device may rewrite it, each operator
goes to the highest score, neighbours with the same winner form a part, and each part is loaded
as a `Kernel`.

Derive from a kind's class and decorate with its `register_` function, giving the name as a
literal: inferd reads it from the source, to import no more than it needs. An installed plugin has
an entry point named KIND.NAME in the group `inferd.plugins`. Import libraries in `init` or later,
not at the top of the module. Raise `LoadFailed` for a model or setting that you cannot take.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import LoadFailed
from inferd.ipc.messages import TensorSpec
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import Component, Declaration, Finder, Layer

__all__ = [
    "KINDS",
    "Backend",
    "Deployment",
    "Device",
    "Empty",
    "Files",
    "Finder",
    "Framework",
    "Graph",
    "Jit",
    "Kernel",
    "Layer",
    "Layers",
    "LoadFailed",
    "Node",
    "OperatorTime",
    "Profile",
    "Target",
    "Tensor",
    "TensorSpec",
    "describe",
    "register_backend",
    "register_deployment",
    "register_device",
    "register_framework",
    "register_jit",
    "register_layers",
]

#: Contents by file name.
Files = Mapping[str, bytes]

#: An allocator. It takes a shape and a dtype, as `numpy.empty` does.
Empty = Callable[[tuple[int, ...], Any], NDArray[Any]]


def describe(spec: TensorSpec) -> str:
    """A tensor's type and shape, for a message."""
    if spec.shape is None:
        return f"{spec.dtype} of any shape"
    return f"{spec.dtype} of shape {spec.shape}".replace("None", "any")


@dataclass(eq=False)
class Tensor:
    """One value of a graph. Nodes that share a tensor hold the same object."""

    index: int
    spec: TensorSpec  # with scale and zero point, if one pair holds for the whole tensor
    data: memoryview | None = None  # the bytes of a constant
    offset: int | None = None  # its place in the arena, if a compiler has planned one
    variable: bool = False  # it keeps its value from one run to the next
    scales: Sequence[float] = ()  # one, or one for each index of `axis`
    zero_points: Sequence[int] = ()
    axis: int = 0

    @property
    def value(self) -> NDArray[Any] | None:
        """A constant as a read-only array."""
        if self.data is None:
            return None
        shape = [-1 if size is None else size for size in self.spec.shape or ()]
        return np.frombuffer(self.data, self.spec.dtype).reshape(shape)


@dataclass(eq=False)
class Node:
    """One use of an operator."""

    index: int
    name: str
    operator: str  # as the format spells it: "CONV_2D", "MatMul", "ethos-u"
    inputs: Sequence[Tensor | None] = ()  # None stands for an optional input that is left out
    outputs: Sequence[Tensor] = ()
    layout: str = ""  # of its first input, such as "nhwc"
    custom: bool = False
    options: bytes = b""  # of a custom operator, in a form that it defines


@dataclass(eq=False)
class Graph:
    """A model, or a part of one. `nodes` are in an order in which they can run."""

    framework: str
    path: Path  # a file with exactly this graph, which never changes
    nodes: Sequence[Node]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    metadata: Mapping[str, memoryview] = field(default_factory=dict)
    stateful: bool = False  # a run depends on earlier ones, so each session gets its own kernels
    resets: bool = False  # its state is meant to start afresh in each run, unless `state` is set
    input_names: Sequence[str] = ()  # what clients call them, if not by their tensors' names
    output_names: Sequence[str] = ()


@dataclass(frozen=True)
class Target:
    """The engine that a model is opened for.

    Each setting that a manifest declares is an attribute too, such as `target.delegate`.
    """

    engine: str
    source: Path  # the configured model file, for its name and its neighbours
    device: "Device"
    service_dir: Path  # for `Client`, to call another engine
    find: Finder
    threads: int = 1
    cache_dir: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that manifests declare

    def __getattr__(self, name: str) -> Any:
        if name not in (settings := vars(self).get("settings", {})):
            raise AttributeError(f"no installed manifest declares the setting {name!r}")
        return settings[name]

    def changed(self, **settings: Any) -> "Target":
        """A copy with other values for some of the declared settings."""
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class OperatorTime:
    """What one operator takes in one run."""

    name: str
    operator: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The operators of a part, in the order in which they run."""

    method: str  # tells the user how the times were got, or why there are none
    operators: Sequence[OperatorTime] = ()
    estimated: bool = False  # worked out, and not measured


class Kernel:
    """A loaded part of a model. `inputs` and `outputs` are set by one that knows them best."""

    #: For a whole model, these replace the graph's descriptions of its inputs and outputs.
    inputs: Sequence[TensorSpec] | None = None
    outputs: Sequence[TensorSpec] | None = None

    #: The inputs, by name, that a request may leave out. They then come as None.
    optional: Collection[str] = ()

    #: Further inputs, whose values the model has. If a request gives any, they follow the others.
    defaults: Sequence[TensorSpec] = ()

    #: True if its runtime takes a list for an array, and an array of any shape for a scalar.
    lenient: bool = False

    def run(self, inputs: Sequence[Any], empty: Empty) -> Sequence[NDArray[Any]]:
        """Return the outputs, in arrays that no later run changes. The inputs are only lent.

        An output that is made with `empty` reaches the client without a further copy.
        """
        raise NotImplementedError

    def layers(self, inputs: Sequence[Any]) -> Iterable[Layer] | None:
        """The steps inside the run that has just ended, which had these inputs.

        With None, the kernel is shown as a single layer. This must not change later results.
        """
        return None

    def profile(self, inputs: Sequence[Any]) -> Profile | None:
        """Time its operators on these inputs, for `inferd profile`.

        With None, the kernel is timed as a whole. This must not change later results.
        """
        return None

    def reset(self) -> bool:
        """Go back to the state after loading, and return True. Otherwise it is loaded again."""
        return False

    def trim(self) -> None:
        """Give back the memory that large requests have left. This must not change results."""


class Jit(Component):
    """A compiler."""

    kind = "jit"

    def compile(self, sources: Files, settings: Mapping[str, Any]) -> Files:
        """Raise `InvalidInput` with the compiler's own words if the sources are at fault."""
        raise NotImplementedError


class Device(Component):
    """What an engine's `device` setting names. Each opened model gets an instance of its own."""

    kind = "device"

    #: Set by `rewrite` if the device will use the engine's `delegate`, so that no backend does.
    takes_delegate = False

    def absence(self) -> str | None:
        """Why this machine does not have the device, or None if it does."""
        return None

    def open(self, target: Target) -> None:
        """Runs first. Check the settings here, and take hold of the hardware."""
        if reason := self.absence():
            raise LoadFailed(f"the device {self.declaration.name!r} is not present: {reason}")

    def rewrite(self, graph: Graph, target: Target) -> bytes | None:
        """A model of the same format to run in this one's place, such as its compiled form."""
        return None

    def allocator(self, framework: str) -> Empty | None:
        """Makes the tensors that kernels hand on. With None, the default one serves."""
        return None

    def estimate(self, whole: Graph, part: Graph) -> Profile | None:
        """For a part that runs on the device, what takes the place of its kernel's `profile`."""
        return None


class Layers(Component):
    """The custom operator that has this plugin's name. In scores, its backend is "layers"."""

    kind = "layers"

    #: With "cpu" among them it serves every engine, since any device has a CPU beside it.
    devices: ClassVar[Sequence[str]] = ("cpu",)

    #: True if a kernel remembers earlier runs. Each session then gets its own.
    stateful: ClassVar[bool] = False

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        """The kernel gets one value for each of `node.inputs`, and returns `node.outputs`.

        Constants come as arrays too. An input that is left out, or that nothing writes (scratch
        memory, a variable), comes as None.
        """
        raise NotImplementedError


class Backend(Component):
    """Runs the operators that it wins."""

    kind = "backend"

    frameworks: ClassVar[Sequence[str]] = ()

    #: With "cpu" among them it serves every engine, since any device has a CPU beside it.
    devices: ClassVar[Sequence[str]] = ("cpu",)

    #: By "OPERATOR::layout", "OPERATOR" or "*", which stands for any that is not custom.
    scores: ClassVar[Mapping[str, int]] = {}

    def score(self, node: Node, target: Target) -> int | None:
        """None if it cannot run the node. The built-in backends have 100. May precede `init`."""
        keys = [f"{node.operator}::{node.layout}", node.operator, *([] if node.custom else ["*"])]
        return next((self.scores[key] for key in keys if key in self.scores), None)

    def load(self, graph: Graph, target: Target) -> Kernel:
        """The kernel gets arrays for `graph.inputs`, and returns `graph.outputs`."""
        raise NotImplementedError


class Framework(Component):
    """The model format whose files end in a dot and this plugin's name."""

    kind = "framework"

    def read(self, path: Path) -> Graph:
        """The file may hold anything. Raise `LoadFailed` with what is wrong with it."""
        raise NotImplementedError

    def metadata(self, path: Path) -> Metadata:
        """Labels and the like, of a file that `read` takes. `ValueError` if they are damaged."""
        return Metadata()

    def describe(self, path: Path) -> Mapping[str, Any]:
        """What the format's own runtime tells a program about a file that has loaded, as JSON data.

        A class that stands in for that runtime's gets it from a plain engine, as the option
        "description".
        """
        return {}

    def parts(self, path: Path, source: Path) -> Iterable[Path]:
        """Name the files or folders beside `source` that the model at `path` needs.

        The service keeps copies of them in the same places beside `path`.
        """
        return ()

    def gather(self, path: Path, source: Path) -> Iterable[bytes | memoryview] | None:
        """If the model at `path` has parts in files beside `source`: the whole as one file.

        The service keeps that in the model's place, so that the parts cannot change under it.
        """
        return None

    def select(self, path: Path, signature: str | None) -> Iterable[bytes | memoryview] | None:
        """A model whose main graph is this signature, or None if the one at `path` is that."""
        if signature is not None:
            raise LoadFailed("its format has no signatures, and `signature` names one")
        return None

    def cut(self, whole: Graph, part: Graph, file: BinaryIO) -> None:
        """Write `part` as a model of its own. Without this, a model goes to one backend whole."""
        raise NotImplementedError


class Deployment(Component):
    """What `inferd deploy --format` names."""

    kind = "deployment"

    def package(self, model: bytes, name: str, find: Finder) -> Files:
        """The files for a compiled model. `find(Jit, "cc")` gives the C compiler."""
        raise NotImplementedError


KINDS: Mapping[str, type[Component]] = {
    each.kind: each for each in (Jit, Device, Layers, Backend, Framework, Deployment)
}

C = TypeVar("C", bound=type[Component])


class _Register(Protocol):
    def __call__(self, *, name: str, api: str) -> Callable[[C], C]:
        """Declare a class as a plugin. `api` is the plugin API version that it was written for."""


def _register(base: type[Component]) -> _Register:
    def register(*, name: str, api: str) -> Callable[[C], C]:
        def declare(cls: C) -> C:
            if not issubclass(cls, base):
                raise TypeError(f"register_{base.kind} is for a subclass of {base.__name__}")
            cls.declaration = Declaration(name, 1, api)
            return cls

        return declare

    return register


register_jit = _register(Jit)
register_device = _register(Device)
register_layers = _register(Layers)
register_backend = _register(Backend)
register_framework = _register(Framework)
register_deployment = _register(Deployment)
