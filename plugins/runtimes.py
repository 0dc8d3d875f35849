"""Text on its way to and from LiteRT, ONNX Runtime and the compilers."""

from collections.abc import Mapping


def spelled(options: Mapping[str, object]) -> dict[str, str]:
    """Delegates and providers take strings, with booleans in lower case."""
    return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in options.items()}


def one_line(value: object) -> str:
    return " ".join(str(value).split())
