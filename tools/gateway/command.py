"""`inferd gateway`. This module imports without the extra; the others need it."""

import ipaddress
import os
import re
import socket
from importlib.util import find_spec
from typing import TextIO

import click

from inferd.sdk import Client, ConfigError
from inferd.sdk.extras import how_to_add
from inferd.tools.commands.common import options

TOKEN_VARIABLE = "INFERD_GATEWAY_TOKEN"


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="The IP address to listen on. Any but loopback needs a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--token-file",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help=f"Holds the bearer token that requests must carry [default: ${TOKEN_VARIABLE}].",
)
@click.option(
    "--max-body",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    metavar="MIB",
    help="The largest request body, in MiB.",
)
@click.option(
    "--timeout",
    type=options.Number(0, 86400, min_open=True),
    default=30.0,
    show_default=True,
    metavar="SECONDS",
    help="For a body to arrive, for an engine to load, and for its answer.",
)
@click.option(
    "--priority",
    type=click.IntRange(-100, 100),
    default=0,
    show_default=True,
    help="Of HTTP requests, against the service's other clients.",
)
@options.folder
def command(
    host: str,
    port: int,
    token_file: TextIO | None,
    max_body: int,
    timeout: float,
    priority: int,
    folder: str | None,
) -> None:
    """Serve the engines over HTTP, in the Open Inference Protocol (KServe v2)."""
    token = _token(token_file)
    address = _address(host, token)
    if not all(map(find_spec, ("prometheus_client", "starlette", "uvicorn"))):
        raise ConfigError(f"the gateway is an extra; {how_to_add('gateway')}")
    from inferd.tools.gateway.app import Gateway

    with _listen(address, port) as listener, Client(folder, timeout=timeout) as client:
        Gateway(client, max_body * 2**20, priority).serve(listener, token)


def _token(file: TextIO | None) -> str | None:
    text = file.read(4096) if file else os.environ.get(TOKEN_VARIABLE)
    if text is not None and not re.fullmatch(r"[!-~]{1,1024}", text.strip()):
        source = file.name if file else TOKEN_VARIABLE
        raise ConfigError(f"{source} must hold a token: one word of 1 to 1024 ASCII characters")
    return text and text.strip()


def _address(host: str, token: str | None) -> str:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise ConfigError(f"--host takes an IP address, not {host!r}") from None
    if not address.is_loopback and token is None:
        raise ConfigError(
            f"other machines can reach {host}, so it needs a token: "
            f"give --token-file, or set {TOKEN_VARIABLE}"
        )
    return str(address)


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port} of {address}: {error.strerror}") from None
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
    # a response's body waits 40 ms for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
