"""Shared memory, messages and channels: what every inferd process has in common."""

import os

if not (hasattr(os, "memfd_create") and hasattr(os, "pidfd_open")):
    raise ImportError(
        "inferd needs os.memfd_create and os.pidfd_open. This Python was built without them, as "
        "conda's is; use your Linux distribution's, or one that is compiled on it"
    )
