"""`inferd run`."""

from pathlib import Path
from typing import Any, Literal

import click
import numpy as np

from inferd.runtime.log import printable
from inferd.sdk import DataInfo, InvalidInput, Session, TensorSpec, decode
from inferd.tools import options
from inferd.tools.inputs import read_request
from inferd.tools.target import connect


@click.command()
@click.argument("target", metavar="MODEL_OR_ENGINE")
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Save arrays to this .npz.")
@click.option("--timeout", default=120.0, show_default=True, help="Seconds to load, and to run.")
@options.channel
@options.config
@options.folder
@options.as_json
def command(
    target: str,
    inputs: tuple[str, ...],
    output: Path | None,
    timeout: float,
    channel: Literal["zmq", "lane"],
    config: str | None,
    folder: str | None,
    as_json: bool,
) -> None:
    """Run one inference.

    A model file, or an engine of --config, gets a private service. Any other name is an engine of
    the running service. An INPUT is a .npy file or raw bytes; NAME=FILE gives it by name.
    """
    with (
        connect(target, config, folder) as (client, engine),
        client.prepare(engine, channel=channel, timeout=timeout) as session,
    ):
        results = _infer(session, inputs, timeout)
    if output is not None:
        _save(output, results)
    if as_json:
        options.print_json({"engine": engine, "outputs": [_as_json(*each) for each in results]})
    else:
        for spec, value in results:
            click.echo(_as_text(spec, value))


def _infer(
    session: Session, inputs: tuple[str, ...], timeout: float
) -> list[tuple[TensorSpec, Any]]:
    request = read_request(session, inputs)
    try:
        with session.process(request, timeout) as result:
            try:
                values = decode(result)
            except InvalidInput:  # a plugin may answer with plain bytes
                values = (bytes(result),)
    finally:
        if isinstance(request, DataInfo):
            request.free()
    if len(values) == len(session.outputs):
        return list(zip(session.outputs, values, strict=True))
    return [(TensorSpec(f"output{index}", "", None), each) for index, each in enumerate(values)]


def _save(path: Path, results: list[tuple[TensorSpec, Any]]) -> None:
    try:
        with path.open("wb") as file:
            np.savez(file, *[np.asarray(value) for _, value in results])
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist()) if value.dtype.kind == "c" else value.tolist()
        case complex():
            return [value.real, value.imag]
        case DataInfo():
            return bytes(value)
        case list():
            return [_plain(item) for item in value]
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
    return value


def _as_json(spec: TensorSpec, value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"name": spec.name, "value": _plain(value)}
    form = {"name": spec.name, "dtype": value.dtype.name, "shape": value.shape}
    scaling = {"scale": spec.scale, "zero_point": spec.zero_point} if spec.scale else {}
    return {**form, **scaling, "value": _plain(value)}


def _as_text(spec: TensorSpec, value: Any) -> str:
    name = printable(spec.name)
    if not isinstance(value, np.ndarray):
        return f"{name}: {_plain(value)!r}"
    lines = [f"{name}: {value.dtype.name} {value.shape}", np.array2string(value, threshold=200)]
    if value.size > 1 and value.size == value.shape[-1] and value.dtype.kind in "iuf":
        best = int(value.argmax())
        score = (float(value.flat[best]) - spec.zero_point) * (spec.scale or 1)
        lines.append(f"highest: index {best}, {score:.4g}")
    return "\n".join(lines)
