"""The file that names the accepted configuration and versions. Replacing it commits an update.

Its first line is "inferd-store FORMAT CRC32", and the rest is a `Record` as MessagePack maps. A new
field needs a default. Any other change to a stored type, the settings included, needs a higher
`FORMAT`, and code here that still reads every earlier one.
"""

from binascii import crc32
from contextlib import suppress
from pathlib import Path

import msgspec

from inferd.runtime.config.reading import ConfigSource
from inferd.runtime.config.settings import Config
from inferd.runtime.config.tables import convert_size
from inferd.runtime.store.snapshot import Version
from inferd.runtime.store.store import Store, sync, sync_originals

FORMAT = 1
NAME = "record"


class Record(msgspec.Struct):
    source: ConfigSource
    config: Config
    versions: dict[str, Version]  # by engine


class Damaged(Exception):
    """The record cannot be trusted."""


class TooNew(Exception):
    """A later release has written the store, and may want it back."""


def read(store: Store) -> Record | None:
    try:
        head, _, body = Path(store.root, NAME).read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Damaged(error.strerror) from None
    number = head.removeprefix(b"inferd-store ").partition(b" ")[0]
    if not (number.isdigit() and head == _head(number, body)):
        raise Damaged("its checksum is wrong")
    if int(number) > FORMAT:
        raise TooNew(f"it has format {int(number)}, and this inferd knows {FORMAT}")
    try:
        return msgspec.msgpack.decode(body, type=Record, dec_hook=convert_size)
    except msgspec.DecodeError as error:
        raise Damaged(str(error)) from None


def write(store: Store, record: Record) -> None:
    """Replace the record in one step. Nothing is written if it is the same, since this is flash."""
    body = msgspec.msgpack.encode(record, enc_hook=int)
    data, path = _head(b"%d" % FORMAT, body) + b"\n" + body, Path(store.root, NAME)
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    source = record.source
    sync_originals(filter(None, (source.file, *source.models, *record.config.model_path)))
    draft = path.with_suffix(".draft")
    path.parent.mkdir(0o700, exist_ok=True)
    try:
        draft.write_bytes(data)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def _head(number: bytes, body: bytes) -> bytes:
    return b"inferd-store %s %08x" % (number, crc32(number + body))
