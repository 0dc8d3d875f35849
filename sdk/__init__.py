"""What applications import. Plugin authors add `inferd.sdk.plugin`."""

from inferd.ipc.codec import decode, encode
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import (
    AccessDenied,
    Cancelled,
    Closed,
    ConfigError,
    DeadlineExceeded,
    EngineNotFound,
    InferdError,
    InvalidInput,
    LimitExceeded,
    LoadFailed,
    OwnershipError,
    PluginError,
    ProtocolError,
    QueueFull,
    RetCode,
    ServiceDead,
    StateLost,
    Superseded,
    WorkerDied,
)
from inferd.ipc.messages import TensorSpec
from inferd.sdk._client.callbacks import ServiceDeadEvent
from inferd.sdk._client.memory import BufferInfo
from inferd.sdk.client import Client
from inferd.sdk.service import Service
from inferd.sdk.session import Session
from inferd.sdk.stream import AsyncStream, Stream

__all__ = [
    "AccessDenied",
    "AsyncStream",
    "BufferInfo",
    "Cancelled",
    "Client",
    "Closed",
    "ConfigError",
    "DataInfo",
    "DeadlineExceeded",
    "EngineNotFound",
    "InferdError",
    "InvalidInput",
    "LimitExceeded",
    "LoadFailed",
    "OwnershipError",
    "PluginError",
    "ProtocolError",
    "QueueFull",
    "RetCode",
    "Service",
    "ServiceDead",
    "ServiceDeadEvent",
    "Session",
    "StateLost",
    "Stream",
    "Superseded",
    "TensorSpec",
    "WorkerDied",
    "decode",
    "encode",
]
