"""Vela's estimates for the NPU's parts of a model, by the layers of its source."""

from collections import Counter

from inferd.plugins.ethosu.device.compiled import OPERATOR
from inferd.plugins.ethosu.device.delegated import DELEGATE
from inferd.plugins.ethosu.device.tracing import Origin
from inferd.sdk.kinds import Graph, OperatorTime, Profile


def profile(origin: Origin | None, whole: Graph, part: Graph) -> Profile | None:
    """There is an `origin` if the model was compiled here."""
    if any(node.operator == DELEGATE for node in part.nodes):
        return Profile("A .pte file has no estimates. `inferd npu compile` gives its .tosa's.")
    on_npu = [node for node in whole.nodes if node.operator == OPERATOR]
    wanted = [at for at, node in enumerate(on_npu) if node in part.nodes]
    if not wanted:
        return None
    if origin is None:
        return Profile("A compiled model has no estimates. Give the model that it came from.")
    tables, report = origin.compilation.debug, origin.compilation.report
    streams = [row["id"] for row in tables["cmdstream"].rows()]  # in the operators' order
    own = {stream for at, stream in enumerate(streams) if at in wanted}
    steps = {row["scheduled_id"] for row in tables["queue"].rows() if row["cmdstream_id"] in own}
    if len(streams) != len(on_npu) or steps - {row["id"] for row in tables["perf"].rows()}:
        return Profile(  # its table has the layers of the last subgraph only
            "Vela has no estimates by layer for a model with several subgraphs. "
            f"For all of it, it estimates {report.seconds * 1e3:.3g} ms on an {report.accelerator}."
        )
    cycles: Counter[tuple[str, str]] = Counter()
    for row in tables["perf"].rows():
        if row["id"] in steps:
            node = origin.nodes.get(row["id"])
            layer = (node.name, node.operator) if node else (row["name"], row["operator"])
            cycles[layer] += int(row["op_cycles"])
    tick = report.seconds / max(report.cycles, 1)
    memory = ", ".join(f"{size:,} bytes of {kind}" for kind, size in report.memory.items())
    method = (
        f"Vela's estimates for an {report.accelerator} ({report.system_config}, "
        f"{report.memory_mode}), on which the model takes {memory}."
    )
    times = [OperatorTime(*layer, count * tick) for layer, count in cycles.items()]
    return Profile(method, times, estimated=True)
