"""Who may ask, and how much they may send."""

import asyncio
import hmac
import re
import zlib
from collections.abc import Iterator
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

BODIES = 4  # of the largest size fit in memory at once
SMALL = 2**12  # bytes that the limit on connections bounds well enough

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.ASCII | re.IGNORECASE)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def refusal(headers: Headers, token: str | None) -> HTTPException | None:
    """Browsers mark what a page sends, in headers that the page cannot set or remove.

    The exception is a GET to the page's own name, once that resolves to this machine. It has that
    name in `Host`, and no token.
    """
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        return HTTPException(403, "the gateway takes no requests from web pages")
    if token is None:
        if _LOOPBACK.fullmatch(headers.get("host", "")):
            return None
        return HTTPException(403, "without a token, Host must be localhost or a loopback address")
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode()):
        return None
    advice = "send the gateway's token in the header `Authorization: Bearer TOKEN`"
    return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


class Memory:
    """Counts what requests and responses hold, within a limit for all of them."""

    def __init__(self, max_body: int) -> None:
        self._limit = BODIES * max_body
        self._held: dict[object, int] = {}
        self._total = 0

    def hold(self, request: object, size: int) -> None:
        """Set what a request holds. One that is alone or small is never refused."""
        others = self._total - self._held.get(request, 0)
        if others and size > SMALL and others + size > self._limit:
            raise HTTPException(503, f"the gateway holds {BODIES} times its --max-body already")
        self._held[request], self._total = size, others + size

    def release(self, request: object) -> None:
        self._total -= self._held.pop(request, 0)


class Bodies:
    """Reads request bodies, within a limit for each."""

    def __init__(self, limit: int, timeout: float, memory: Memory) -> None:
        self._limit = limit
        self._timeout = timeout
        self._memory = memory

    async def read(self, request: Request, holder: object) -> bytearray:
        body = bytearray()
        self._check(int(request.headers.get("content-length", 0)))
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, f"Content-Encoding may be gzip or deflate, not {encoding!r}")
        packed = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in request.stream():
                    room = self._limit - len(body)
                    for piece in _inflate(packed, chunk, room + 1) if packed else [chunk]:
                        self._check(len(body) + len(piece))
                        self._memory.hold(holder, len(body) + len(piece))
                        body += piece
                        if packed:  # one chunk may inflate to the whole limit
                            await asyncio.sleep(0)
                    if packed and packed.unused_data:
                        raise zlib.error("more follows the end of the stream")
            if packed and not packed.eof:
                raise zlib.error("the stream is cut short")
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive in {self._timeout:g} s") from None
        return body

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is over the --max-body of {self._limit} bytes")


def _inflate(packed: Any, chunk: bytes, most: int) -> Iterator[bytes]:
    while most > 0 and (piece := packed.decompress(chunk, min(most, 2**20))):
        yield piece
        chunk, most = packed.unconsumed_tail, most - len(piece)
