"""Keyword spotting on the command line."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inferd.sdk import InvalidInput, Session, decode
from inferd.sdk.kws._audio import Converter
from inferd.sdk.kws._sound_files import read_audio
from inferd.sdk.kws._spotter import BEGIN, Detection, KeywordSpotter
from inferd.sdk.task import Input, Result, Task, Wish

_SUFFIXES = ".wav .flac .ogg .opus .mp3 .aif .aiff .aifc .au .caf .oga .rf64 .w64"
_MOST_PIECES = 64  # of a sound file, for a profile


class Listening(Task):
    """Bare samples state no rate, so they have the engine's."""

    def takes(self, path: Path) -> bool:
        return path.suffix.lower() in _SUFFIXES.split()

    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        heard: list[Detection] = []
        client, channel = session.client, wish.channel
        with KeywordSpotter(session.engine, heard.append, client=client, channel=channel) as ear:
            for path, samples in inputs:
                if samples is None:
                    ear.feed_file(path)
                else:
                    ear.feed(samples)
                ear.finish()
                yield Result({"detections": [each._asdict() for each in heard]})
                heard.clear()

    def show(self, name: str, fields: Mapping[str, Any]) -> list[str]:
        lines = ["{time:7.2f} s  {score:.3f}  {label}".format(**d) for d in fields["detections"]]
        return [f"{name}:" if lines else f"{name}: no keyword", *lines]

    def repeat(self, session: Session, given: Input | None) -> tuple[Callable[[], object], str]:
        """A stream that goes round and round, a hop at a time."""
        rate, hop, *_ = decode(session.prepared)
        size = 2 * hop
        if given is None:
            pcm = np.random.default_rng(0).integers(-3000, 3000, max(rate, hop), np.int16).tobytes()
        else:
            if given.contents is None:
                pieces = read_audio(given.path, rate)
            else:
                pieces = iter(Converter(rate, 1, rate).convert(given.contents))
            if len(pcm := b"".join(itertools.islice(pieces, _MOST_PIECES))) < size:
                raise InvalidInput(f"{given.path} is shorter than one hop of {hop} samples")
        hops = itertools.cycle(pcm[at : at + size] for at in range(0, len(pcm) - size + 1, size))
        operations = itertools.chain([BEGIN], itertools.repeat(0))
        return (
            lambda: session.process(next(hops), operation=next(operations)).free(),
            f"in hops of {1000 * hop / rate:g} ms",
        )
