"""The backends for `.pte` files: ExecuTorch's own runtime, and numpy around an NPU's parts.

A worker imports this module whatever its model's format, so the rest is imported when it is needed.
"""

from collections.abc import Mapping

from inferd.sdk.kinds import Backend, Graph, Kernel, LoadFailed, Node, Target, register_backend

_NEVER_BOUND = "EthosUBackend"  # a delegate that the Python bindings do not have


@register_backend(name="numpy", api="1.0")
class Numpy(Backend):
    """Quantises, dequantises and reshapes. On the CPU alone, the runtime keeps a file whole."""

    frameworks = ("pte",)

    def score(self, node: Node, target: Target) -> int | None:
        from inferd.plugins.executorch.arrays import step_for

        if not step_for(node):
            return None
        return 10 if target.device.declaration.name == "cpu" else 200

    def load(self, graph: Graph, target: Target) -> Kernel:
        from inferd.plugins.executorch.arrays import ArrayKernel

        return ArrayKernel(graph)


@register_backend(name="executorch", api="1.0")
class ExecuTorch(Backend):
    """ExecuTorch's runtime, through its Python bindings, which need torch."""

    frameworks = ("pte",)

    @classmethod
    def init(cls) -> Mapping[str, str]:
        from inferd.plugins.executorch import runtime

        return runtime.versions()

    def score(self, node: Node, target: Target) -> int | None:
        if node.operator == _NEVER_BOUND:
            return None
        return 1 if node.custom else 100

    def load(self, graph: Graph, target: Target) -> Kernel:
        from inferd.plugins.executorch import runtime

        if target.delegate and not target.device.takes_delegate:
            raise LoadFailed("a `delegate` is for TFLite models, or for an Ethos-U")
        return runtime.load(graph, target.threads)
