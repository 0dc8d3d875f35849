"""`inferd stress`: load an engine, check every answer, and look for leaks."""

import importlib.util
import os
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from inferd.sdk.extras import how_to_add
from inferd.tools.commands.common import options
from inferd.tools.commands.common.target import connect, is_model
from inferd.tools.commands.stress import report
from inferd.tools.commands.stress.damage import Damage
from inferd.tools.commands.stress.run import Length, Run
from inferd.tools.commands.stress.workload import SHARING, Plan

_file = click.Path(exists=True, dir_okay=False)
_model = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_seconds = options.Number(0, 10**7, min_open=True)


@click.command()
@click.argument("targets", nargs=-1, metavar="[MODEL_OR_ENGINE]...")
@click.option("--input", "inputs", multiple=True, metavar="FILE", help="As for `inferd run`.")
@click.option("--expect", multiple=True, type=_file, help="Each output, as .npy or raw bytes.")
@click.option(
    "--beside", multiple=True, type=_model, help="A model to add to the built-in engines."
)
@click.option("--clients", default=4, type=click.IntRange(1), show_default=True, help="Processes.")
@click.option("--duration", default=30.0, type=_seconds, show_default=True, help="Seconds.")
@click.option("--requests", default=0, type=click.IntRange(0), help="Go on to this many answers.")
@click.option("--kills", default=0, type=click.IntRange(0), help="Go on to this many kills.")
@click.option("--chaos", is_flag=True, help="Kill, stop, reload, unload, damage files.")
@click.option("--interval", default=0.5, type=_seconds, show_default=True, help="Between blows.")
@click.option("--seed", default=0, show_default=True, help="Of the calls and the chaos.")
@click.option("--timeout", default=30.0, type=_seconds, show_default=True, help="Of one request.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="A .png or .svg.")
@options.config
@options.folder
@options.as_json
def command(
    targets: tuple[str, ...],
    inputs: tuple[str, ...],
    expect: tuple[str, ...],
    beside: tuple[Path, ...],
    clients: int,
    duration: float,
    requests: int,
    kills: int,
    chaos: bool,
    interval: float,
    seed: int,
    timeout: float,
    plot: Path | None,
    config: str | None,
    folder: str | None,
    as_json: bool,
) -> None:
    """Load an engine from several processes, check every answer, and look for leaks.

    Without MODEL_OR_ENGINE, a built-in engine gets requests of mixed sizes. Otherwise answers must
    equal --expect, or else the first answer to --input or to made-up tensors. Exits 1 on any wrong
    answer, lost request, unexpected error or growth.
    """
    target = targets[0] if targets else None
    if targets[1:] and (inputs or expect or any(map(is_model, targets))):
        raise click.UsageError("several targets must be engines, with no --input or --expect")
    if target is None and (inputs or expect or config):
        raise click.UsageError("--input, --expect and --config need a MODEL_OR_ENGINE")
    if kills and not chaos:
        raise click.UsageError("--kills needs --chaos")
    if target is not None and beside:
        raise click.UsageError("--beside is for the built-in engines: give no MODEL_OR_ENGINE")
    if chaos and target is not None and not (config or is_model(target)):
        raise click.UsageError("--chaos needs a service of its own: give a model, or --config")
    if plot is not None:
        if importlib.util.find_spec("matplotlib") is None:
            raise click.UsageError(f"--plot needs matplotlib; {how_to_add('plot')}")
        if plot.suffix not in (".png", ".svg") or not os.access(plot.parent, os.W_OK):
            raise click.UsageError(f"--plot needs a .png or .svg in a writable folder, not {plot}")
    if chaos:
        os.environ.setdefault("INFERD_LOG", "critical")  # deaths are the plan
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its clients end with it
    with ExitStack() as stack:
        own = stack.enter_context(tempfile.TemporaryDirectory(prefix="inferd-stress-"))
        damage = Damage(Path(own), seed)
        models = {f"model{number}": path for number, path in enumerate(beside, 1)}
        if target is None:
            config = damage.make_built_in(models)
        private = connect(target or "probe", config, folder, state_dir=str(damage.state_dir))
        client, engine = stack.enter_context(private)
        run = Run(client, Plan(str(client.dir), target is None, seed, timeout, chaos), clients)
        for each in (engine, *(SHARING if chaos and not targets else targets[1:]), *models):
            run.add(each, inputs, expect)
        result = run.execute(Length(duration, requests, kills), interval, damage)
    if as_json:
        options.print_json(report.as_dict(result))
    else:
        click.echo(report.as_text(result))
    if plot is not None:
        report.plot(result, plot)
    if result.problems:
        raise SystemExit(1)
