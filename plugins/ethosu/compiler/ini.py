"""Vela's .ini files."""

import configparser
import math
import re
from collections.abc import Mapping

from inferd.plugins.runtimes import one_line
from inferd.sdk import InvalidInput

_AREAS = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_WHOLE = re.compile(r"\w+_(burst_length|latency|ports_used|max_reads|max_writes)|arena_cache_size")
_REAL = re.compile(r"core_clock|\w+_clock_scale")


def write(**sections: Mapping[str, object]) -> str:
    return "".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )


def plain(text: str, *used: str) -> str:
    """Vela reads the file twice, and its second parser stumbles over `#` and `:`.

    Its errors name no key either, so the sections in `used` and those that they inherit from are
    checked here.
    """
    parser = configparser.RawConfigParser(inline_comment_prefixes=";#")
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        parser.read_file(text.removeprefix("\ufeff").splitlines(), "vela.config")
    except configparser.Error as error:
        raise InvalidInput(one_line(error)[:400]) from None
    for name in filter(parser.has_section, used):
        _check(parser, name, [])
    return write(**{name: parser[name] for name in parser.sections()})


def _check(parser: configparser.RawConfigParser, name: str, heirs: list[str]) -> None:
    for key, value in parser[name].items():
        if key == "inherit":
            known = parser.has_section(value) and value not in (name, *heirs)
            wanted = None if known else "another section, which does not inherit from this one"
        else:
            wanted = _wanted(key, value)
        if wanted:
            raise InvalidInput(f"vela.config: {key} in [{name}] is {value!r}, and must be {wanted}")
        if key == "inherit":
            _check(parser, value, [name, *heirs])


def _wanted(key: str, value: str) -> str | None:
    """What the value has to be, if it is not."""
    if re.fullmatch(r"axi\d_port", key) and value not in _AREAS:
        return f"one of {', '.join(_AREAS)}"
    if key.endswith("_mem_area") and value not in ("Axi0", "Axi1"):
        return "Axi0 or Axi1"
    if _WHOLE.fullmatch(key) and not re.fullmatch(r"\+?[0-9]{1,18}", value):
        return "a whole number, in digits alone"
    if _REAL.fullmatch(key):
        try:
            return None if 0 < float(value) < math.inf else "above 0"
        except ValueError:
            return "a number, such as 0.5 or 500e6"
    return None
