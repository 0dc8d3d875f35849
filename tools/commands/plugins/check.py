"""`inferd plugins check`."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import click

from inferd.runtime.config.declarations import installed
from inferd.runtime.loader import sources
from inferd.runtime.loader.inspection import inspect
from inferd.runtime.shared.log import printable
from inferd.sdk import Client, InvalidInput, Service
from inferd.tools.commands.common import options
from inferd.tools.commands.plugins.common import settings_of
from inferd.tools.commands.plugins.contract import Contract, Verdict

PATIENCE = 130.0  # longer than the watchdog's by default, which names what went wrong

_COLOURS = {"ok": "green", "failed": "red", "skipped": "yellow"}


@click.command()
@click.argument("targets", nargs=-1, metavar="[PLUGIN_OR_ENGINE_OR_FILE]...")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="FILE",
    help="A request that the plugin accepts, as .npy or raw bytes. Repeat it for each input.",
)
@click.option("--prepare", type=click.File("rb"), help="The data to prepare sessions with.")
@options.config
@options.as_json
def command(
    targets: tuple[str, ...],
    inputs: tuple[str, ...],
    prepare: Any,
    config: str | None,
    as_json: bool,
) -> None:
    """Run the contract that every algorithm plugin must meet, in a private service.

    Name installed plugins, plugin files, or engines of --config. With no name, it checks the
    engines of --config, or else those of ./inferd.toml. Exits 1 if any check fails.
    """
    if not targets and config is None:
        if not Path("inferd.toml").is_file():
            raise click.UsageError("name a plugin, a plugin file or a --config file")
        config = "inferd.toml"
    data = prepare.read() if prepare else b""
    results: dict[str, list[Verdict]] = {}
    for engine, settings in _engines(targets, config):
        verdicts = results[engine] = []
        if not as_json:
            click.secho(printable(engine), bold=True)
        with _client(settings, config) as client:
            for verdict in Contract(client, engine, inputs, data).run():
                verdicts.append(verdict)
                if not as_json:
                    _show(verdict)
    if as_json:
        options.print_json(results)
    if any(each.outcome == "failed" for verdicts in results.values() for each in verdicts):
        raise SystemExit(1)


def _engines(targets: tuple[str, ...], config: str | None) -> Iterator[tuple[str, Any]]:
    settings = settings_of(config)
    own = [name for name in settings["engines"] if name not in installed().declared.engines]
    if not targets and not own:
        raise InvalidInput(f"{config} has no engine to check")
    for target in targets or own:
        path, names = list(settings["plugin_path"]), [target]
        if is_file := target.endswith((".py", ".so")):
            file = Path(target).absolute()
            path.insert(0, str(file.parent))
            claims = [c for s in sources.files(path[:1]) if s.place == str(file) for c in s.claims]
            names = [name for kind, name in claims if kind == sources.ALGORITHM and name]
            if not names:
                problem = "declares no algorithm plugin" if file.is_file() else "is not a file"
                raise InvalidInput(f"{target} {problem}")
        for name in dict.fromkeys(names):
            engines = settings["engines"]
            users = [each for each in engines if engines[each]["plugin"] == name]
            users = [target] if target in engines else users
            engine = users[0] if users else name
            table: dict[str, Any] = engines[engine] if users else {"plugin": name}
            if is_file:
                _refuse_if_hidden(file, name, table.get("version"), path)
            table = {**table, "workers": 1, "idle_unload": None, "channels": ["zmq", "lane"]}
            yield engine, {**settings, "plugin_path": path, "engines": {**engines, engine: table}}


def _refuse_if_hidden(file: Path, name: str, version: int | None, path: list[str]) -> None:
    """A worker takes the first file with the highest version, which may be a forgotten copy."""
    holders = [each for each in sources.files(path) if each.may_hold(sources.ALGORITHM, name)]
    if len(holders) < 2:
        return
    found = (each for source in holders for each in inspect(source, path).plugins)
    named = (each for each in found if (each.kind, each.name) == (sources.ALGORITHM, name))
    usable = (each for each in named if not each.reason and version in (None, each.version))
    taken = max(usable, key=lambda each: each.version or 0, default=None)
    if taken and not file.samefile(taken.source):
        raise InvalidInput(f"a worker would take {name!r} from {taken.source}, and not from {file}")


@contextmanager
def _client(settings: Any, config: str | None) -> Iterator[Client]:
    # Relative paths among a plugin's options start at the configuration.
    with chdir(Path(config).parent if config else "."):
        service = Service(config=settings)
    with service, Client(service.dir, timeout=PATIENCE) as client:
        yield client


def _show(verdict: Verdict) -> None:
    outcome = click.style(verdict.outcome.ljust(7), _COLOURS[verdict.outcome])
    detail = f": {printable(verdict.detail)}" if verdict.detail else ""
    click.echo(f"  {outcome}  {verdict.rule}{detail}")
