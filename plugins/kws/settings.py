"""The options of a keyword engine, and those of one session."""

from typing import Annotated

from msgspec import Meta, Struct

from inferd.plugins.kws.mfcc import Features
from inferd.sdk.scorer import Labels

MAX_CHUNK = 10  # seconds, so that one request holds up other sessions only briefly


class Trigger(Struct, kw_only=True, forbid_unknown_fields=True):
    """When a score is a detection. A session may have its own."""

    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    debounce: Annotated[float, Meta(ge=0, le=3600)] = 1.0


class Settings(Trigger, kw_only=True):
    """An engine's options. Where one is None, the model's own value holds."""

    smoothing: Annotated[int, Meta(ge=1, le=100)] | None = None
    hop: Annotated[float, Meta(ge=0.001, le=MAX_CHUNK)] = 0.1
    labels: Labels = None
    background: tuple[str, ...] = ("silence", "unknown", "background", "background noise", "noise")
    softmax: bool = False
    features: Features | None = None
