"""What a worker tells `inferd profile`. Moments are in seconds, on the client's monotonic clock."""

from msgspec import Struct

from inferd.sdk.kinds import Profile


class PartTimes(Struct):
    """One run of one part of a model."""

    part: str
    start: float
    end: float


class RequestTimes(Struct):
    arrived: float  # when the worker read it, which it cannot while it runs another call
    start: float
    end: float
    runs: list[PartTimes]
    others: list[tuple[float, float]]  # other sessions' calls, since this one's previous request


class Timings(Struct):
    requests: list[RequestTimes]
    parts: dict[str, Profile]
    private_memory: int  # of the worker, as `memory_limit` counts it
