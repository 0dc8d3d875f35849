"""`inferd reload`."""

import click

from inferd.runtime.shared.log import printable
from inferd.sdk import Client, LoadFailed
from inferd.tools.commands.common import options
from inferd.tools.commands.common.target import CONNECT_TIME


@click.command()
@click.argument("engines", nargs=-1)
@click.option("--force", is_flag=True, help="Allow other tensors under sessions, or no engines.")
@click.option("--check", is_flag=True, help="Try the changes, and keep the service as it is.")
@options.folder
@options.as_json
def command(
    engines: tuple[str, ...], force: bool, check: bool, folder: str | None, as_json: bool
) -> None:
    """Apply a changed configuration, model or plugin under traffic.

    Waits until the new workers serve. If any change is refused, nothing changes. With ENGINES,
    it restarts those from their present files, changed or not, and leaves all else as it is.
    """
    with Client(folder) as client:
        client.status(CONNECT_TIME)
        report = client.reload(check_only=check, force=force, engines=engines)
    if as_json:
        options.print_json(report)
    else:
        tense = "would be " if check else ""
        lines = [
            f"{tense}{fate}: {', '.join(report[fate])}"
            for fate in ("added", "replaced", "removed")
            if report[fate]
        ]
        lines += [f"not tried, as it is exclusive and running: {n}" for n in report["untried"]]
        click.echo("\n".join(map(printable, lines)) or "nothing has changed")
    if report["failed"]:
        problems = (f"engine {name!r}: {error}" for name, error in report["failed"].items())
        raise LoadFailed(f"still failing: {'; '.join(problems)}")
