"""The calls of the OpenHarmony AI Engine, with its arguments and return codes.

    init -> prepare -> sync_process or async_process, set_option, get_option -> release -> destroy

Every call returns a code, and `last_error` has the text of the calling thread's latest failure.
An output is a `DataInfo` that the caller passes in. A call that fails leaves it empty.
"""

from inferd.ipc.errors import RetCode
from inferd.sdk.aie._calls import (
    aie_client_alloc,
    aie_client_async_process,
    aie_client_destroy,
    aie_client_get_option,
    aie_client_init,
    aie_client_prepare,
    aie_client_release,
    aie_client_set_option,
    aie_client_sync_process,
    last_error,
    process_decode,
    process_encode,
)
from inferd.sdk.aie._types import (
    INVALID_ID,
    AlgorithmInfo,
    ClientInfo,
    ConfigInfo,
    DataInfo,
    IClientCb,
    IServiceDeadCb,
)

__all__ = [
    "INVALID_ID",
    "AlgorithmInfo",
    "ClientInfo",
    "ConfigInfo",
    "DataInfo",
    "IClientCb",
    "IServiceDeadCb",
    "RetCode",
    "aie_client_alloc",
    "aie_client_async_process",
    "aie_client_destroy",
    "aie_client_get_option",
    "aie_client_init",
    "aie_client_prepare",
    "aie_client_release",
    "aie_client_set_option",
    "aie_client_sync_process",
    "last_error",
    "process_decode",
    "process_encode",
]
