"""A voice assistant. Say "Okay Nabu", and ask. Say it again to interrupt the answer.

    arecord -q -t raw -f S16_LE -r 16000 | python assistant.py | aplay -q -t raw -f S16_LE -r 22050

The main loop always listens for the wake word, and each one starts a task that hears a question and
answers it. Cancelling that task closes its streams, which stops the language model and the voice.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

import numpy as np
import soxr
from numpy.typing import NDArray
from sentence_stream import async_stream_to_sentences

from inferd.sdk import Client, InferdError, Service
from inferd.sdk.kws import Detection, KeywordSpotter

LANGUAGE = "en"
MICROPHONE_RATE, SPEAKER_RATE = 16_000, 22_050
WINDOW, CONTEXT = 512, 64  # Silero takes this many new samples, after so many earlier ones
CHUNK = 3 * WINDOW  # samples that are read at a time

# In seconds. A question has at least SPOKEN of speech, and ends with a PAUSE, or at LONGEST.
SPOKEN, PAUSE, PATIENCE, LONGEST = 0.3, 0.8, 5.0, 15.0
AHEAD = 0.2  # of audio that the speaker is given early, and so plays after an interruption

Samples = NDArray[np.int16]


def show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Conversation:
    """One question and its answer. Its `task` does all the work."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._microphone = asyncio.Queue[Samples | None](int(LONGEST * MICROPHONE_RATE / CHUNK))
        self.task = asyncio.create_task(self._run())

    def hear(self, chunk: Samples | None) -> None:
        """Take the microphone's next chunk, or None at its end."""
        with suppress(asyncio.QueueFull):  # no question needs more
            self._microphone.put_nowait(chunk)

    async def _run(self) -> None:
        show("listening")
        try:
            if question := await self._transcribe(await self._record()):
                show(f"you: {question}")
                # The model never waits for the speaker, since a stream that is not read is lost.
                sentences, sounds = asyncio.Queue[str | None](), asyncio.Queue[Samples | None](1)
                async with asyncio.TaskGroup() as steps:
                    steps.create_task(self._think(question, sentences))
                    steps.create_task(self._speak(sentences, sounds))
                    steps.create_task(play(sounds))
        except* InferdError as failures:
            show(f"failed: {failures.exceptions[0]}")
        show("waiting")

    async def _record(self) -> Samples:
        """The question's audio, which is empty if nobody spoke."""
        chunks, spoken, silent = [np.zeros(CONTEXT, np.int16)], 0.0, 0.0
        async with await self._client.prepare_async("speech") as detector:
            while silent < (PAUSE if spoken >= SPOKEN else PATIENCE):
                chunk = await self._microphone.get()
                if chunk is None or len(chunks) == self._microphone.maxsize:
                    break
                audio = np.concatenate([chunks[-1][-CONTEXT:], chunk]).astype(np.float32) / 32768
                windows = [audio[at : at + CONTEXT + WINDOW] for at in range(0, CHUNK, WINDOW)]
                chunks.append(chunk)
                if (await detector.infer_async(np.stack(windows))).max() > 0.5:
                    spoken, silent = spoken + CHUNK / MICROPHONE_RATE, 0.0
                else:
                    silent += CHUNK / MICROPHONE_RATE
        return np.concatenate(chunks) if spoken >= SPOKEN else np.zeros(0, np.int16)

    async def _transcribe(self, audio: Samples) -> str:
        if not len(audio):
            return ""
        async with await self._client.prepare_async("whisper") as whisper:
            return str(await whisper.infer_async(audio, LANGUAGE))

    async def _think(self, question: str, sentences: asyncio.Queue[str | None]) -> None:
        async with (
            await self._client.prepare_async("chat") as chat,
            chat.stream_async(question) as tokens,
        ):
            async for sentence in async_stream_to_sentences(tokens):
                sentences.put_nowait(sentence)
        sentences.put_nowait(None)

    async def _speak(
        self, sentences: asyncio.Queue[str | None], sounds: asyncio.Queue[Samples | None]
    ) -> None:
        async with await self._client.prepare_async("voice") as voice:
            while (sentence := await sentences.get()) is not None:
                async with voice.stream_async(sentence, None) as chunks:
                    parts = [soxr.resample(it, rate, SPEAKER_RATE) async for rate, it in chunks]
                show(f"assistant: {sentence}")
                await sounds.put(np.concatenate([*parts, np.zeros(SPEAKER_RATE // 4, np.int16)]))
        await sounds.put(None)


async def play(sounds: asyncio.Queue[Samples | None]) -> None:
    """Write at the pace of speech, because what has been written cannot be taken back."""
    played, step = 0.0, SPEAKER_RATE // 20
    while (sound := await sounds.get()) is not None:
        for start in range(0, len(sound), step):
            piece = sound[start : start + step]
            sys.stdout.buffer.write(piece.tobytes())
            sys.stdout.buffer.flush()
            played = max(played, monotonic()) + len(piece) / SPEAKER_RATE
            await asyncio.sleep(played - AHEAD - monotonic())


async def listen(client: Client) -> None:
    """Run until the microphone ends, and the last answer has been given."""
    words: list[Detection] = []
    conversation: Conversation | None = None
    with KeywordSpotter(
        "wake", words.append, client=client, wait=True, on_error=lambda it: show(f"failed: {it}")
    ) as spotter:
        show("waiting")
        while len(pcm := await asyncio.to_thread(sys.stdin.buffer.read, 2 * CHUNK)) == 2 * CHUNK:
            if conversation and conversation.task.done():
                conversation.task.result()  # raises what will not pass, such as a lost speaker
            spotter.feed(pcm)
            if words:
                words.clear()
                if conversation and conversation.task.cancel():
                    show("interrupted")
                conversation = Conversation(client)
            elif conversation:
                conversation.hear(np.frombuffer(pcm, "<i2"))
    if conversation:
        conversation.hear(None)
        await conversation.task


def main() -> None:
    config = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("inferd.toml")
    with (
        suppress(KeyboardInterrupt),
        Service(config=config) as service,
        Client(service.dir, timeout=60) as client,
    ):
        asyncio.run(listen(client))


if __name__ == "__main__":
    main()
