"""Every plugin that a worker could find, each source imported in a process of its own."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from msgspec import Struct

from inferd.runtime.loader import sources
from inferd.runtime.loader.inspection import Findings, Found, inspect
from inferd.runtime.loader.sources import KINDS, Source
from inferd.sdk.plugin import API_VERSION
from inferd.tools.commands.plugins.common import print_table, settings_of

_RUNNERS = ("backend", "layers")


class DeviceView(Struct):
    name: str
    present: bool
    absence: str | None
    backends: list[str]
    layers: list[str]


class Survey(Struct):
    api: str
    plugins: dict[str, list[Found]]  # by kind, in the order of loading
    devices: list[DeviceView]
    libraries: dict[str, str]
    rejected: list[Found]


def survey(config: str | None, timeout: float) -> Survey:
    plugin_path = settings_of(config)["plugin_path"]
    places = sources.files(plugin_path) + sources.installed()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
        reports = list(pool.map(lambda source: inspect(source, plugin_path, timeout), places))
    found = [each for pair in zip(places, reports, strict=True) for each in _account_for(*pair)]
    accepted: dict[tuple[str, str, int | None], Found] = {}
    for each in found:
        if each.reason is None:
            first = accepted.setdefault((each.kind, each.name, each.version), each)
            if first is not each:
                each.reason = f"duplicate name: the one in {first.source} comes first"
    ordered = [accepted[key] for key in sorted(accepted)]
    plugins = {kind: [each for each in ordered if each.kind == kind] for kind in KINDS}

    def serving(kind: str, device: str) -> list[str]:
        return [each.name for each in plugins[kind] if {"cpu", device} & set(each.devices)]

    devices = [
        DeviceView(d.name, not d.absence, d.absence, *(serving(k, d.name) for k in _RUNNERS))
        for d in plugins["device"]
    ]
    libraries = dict(sorted(pair for each in ordered for pair in each.libraries.items()))
    return Survey(API_VERSION, plugins, devices, libraries, [each for each in found if each.reason])


def _account_for(source: Source, report: Findings) -> Iterator[Found]:
    """What the source holds, and what it claims and lacks."""
    stem = Path(source.place).stem
    held = {(each.kind, each.name) for each in report.plugins}
    reason = f"it {report.problem}" if report.problem else None
    missing = [claim for claim in source.claims if claim not in held and (claim[1] or not held)]
    for kind, name in dict.fromkeys(missing if missing or held else [("file", stem)]):
        lack = f"missing declaration: no class is decorated as {_called(kind, name)}"
        yield Found(kind=kind, name=name or stem, source=source.place, reason=reason or lack)
    yield from report.plugins


def _called(kind: str, name: str | None) -> str:
    return f"the {kind} {name!r}" if name and kind in KINDS else "a plugin"


def show(survey: Survey) -> None:
    _heading(f"Plugins (API {survey.api})")
    print_table(
        (
            ("" if index else kind, _label(each), each.summary)
            for kind, plugins in survey.plugins.items()
            for index, each in enumerate(plugins)
        ),
        "  ",
    )
    _heading("\nDevices, and what can run on them")
    print_table(
        (
            (
                each.name,
                ", ".join([*each.backends, *(f"layers:{name}" for name in each.layers)]),
                "" if each.present else f"(not present: {each.absence})",
            )
            for each in survey.devices
        ),
        "  ",
    )
    if survey.libraries:
        _heading("\nLibraries")
        print_table(survey.libraries.items(), "  ")
    if survey.rejected:
        _heading("\nRejected")
    for each in survey.rejected:
        print_table([[f"{each.kind} {each.name} ({each.source})"]], "  ")
        print_table([[each.reason]], "      ")


def _heading(text: str) -> None:
    click.secho(text, bold=True)


def _label(plugin: Found) -> str:
    if plugin.kind != sources.ALGORITHM:
        return plugin.name
    number = "" if plugin.algorithm_type is None else f", type {plugin.algorithm_type}"
    return f"{plugin.name} (version {plugin.version}{number})"
