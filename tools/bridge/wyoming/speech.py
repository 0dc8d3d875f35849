"""What speech to text and text to speech share: one engine, and what it says about itself."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from inferd.runtime.shared.log import log
from inferd.sdk import (
    AccessDenied,
    Client,
    EngineNotFound,
    InferdError,
    InvalidInput,
    PluginError,
    ServiceDead,
    Session,
    decode,
)
from inferd.sdk._channels import on_best_channel
from inferd.tools.bridge.wyoming.events import library

PATIENCE = 0.5  # seconds for a busy or loading engine to describe itself, while a peer waits


class About(msgspec.Struct):
    """A plugin's option "about". It may leave out any part, or have no such option."""

    languages: list[str] = []
    voices: list[str] = []
    author: str = ""
    website: str = ""


class SpeechEngine:
    """An engine that the bridge was given. `languages` stand in if its plugin names none."""

    def __init__(self, client: Client, name: str, languages: Sequence[str]) -> None:
        self.name, self._client, self._languages = name, client, [*languages]
        self.about: About | None = None  # what it said last
        try:
            self._look_up(None)
        except (AccessDenied, EngineNotFound, ServiceDead):
            raise
        except InferdError as error:
            log.warning("engine %r is not offered until it works: %s", name, error)

    def prepare(self, timeout: float | None = None) -> Session:
        """A session for one utterance, so that no peer meets the state that another has left."""
        return on_best_channel(partial(self._client.prepare, self.name, timeout=timeout))

    def offers(self, kind: Any, names: Sequence[str]) -> list[Any]:
        """The library's `AsrModel` or `TtsVoice` for each name."""
        about = self.about or About()
        attribution = library("info").Attribution(about.author, about.website)
        languages = about.languages or self._languages
        return [kind(name, attribution, True, name, None, languages) for name in names]

    def refresh(self) -> About | None:
        """Ask again, since a reload may have brought other voices. None if it has never loaded."""
        with suppress(InferdError):
            self._look_up(PATIENCE)
        return self.about

    def _look_up(self, timeout: float | None) -> None:
        with self.prepare(timeout) as session:
            try:
                with session.get_option("about", timeout=timeout) as answer:
                    (self.about,) = msgspec.convert(decode(answer), tuple[About])
            except InvalidInput:  # the plugin has no such option
                self.about = About()
            except msgspec.ValidationError as error:
                raise PluginError(f'its option "about" is malformed: {error}') from None
