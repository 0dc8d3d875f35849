"""Dumping the layers of this process's requests: to disk, to a callback, or into arrays.

    aclmdl_init_dump -> aclmdl_set_dump, acldump_reg_callback -> requests
                     -> acldump_unreg_callback -> aclmdl_finalize_dump

These are the calls of Ascend's ACL. They hold for every session of the process, open now or later.
Each returns an `AclError`, and `last_error` has the text of a failure. All fail with `FAILURE` from
inside the callback. `Client(dump=...)` takes the place of `aclmdl_init_dump` and `aclmdl_set_dump`
for one client, and raises `ConfigError` instead.
"""

from inferd.sdk.dump._acl import (
    AclError,
    acldump_reg_callback,
    acldump_unreg_callback,
    aclmdl_finalize_dump,
    aclmdl_init_dump,
    aclmdl_set_dump,
    last_error,
)
from inferd.sdk.dump._capture import Capture, DumpedLayer, capture, read_layer
from inferd.sdk.dump._files import DumpCallback, DumpChunk
from inferd.sdk.dump._tap import DumpError

__all__ = [
    "AclError",
    "Capture",
    "DumpCallback",
    "DumpChunk",
    "DumpError",
    "DumpedLayer",
    "acldump_reg_callback",
    "acldump_unreg_callback",
    "aclmdl_finalize_dump",
    "aclmdl_init_dump",
    "aclmdl_set_dump",
    "capture",
    "last_error",
    "read_layer",
]
