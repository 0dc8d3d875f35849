"""Feeds a clip to the wake word again and again, at a microphone's pace.

After each time, it prints what was heard, and the most seconds by which it fell behind.
"""

import json
import time
import wave

from inferd.sdk import Client
from inferd.sdk.kws import KeywordSpotter

SECOND = 32_000  # in bytes
CHUNK = SECOND // 10

with wave.open("/srv/wake/okay_nabu_2.wav") as clip:
    audio = clip.readframes(clip.getnframes()) + bytes(SECOND)

heard = []
with Client(timeout=300) as client, KeywordSpotter("nabu", heard.append, client=client) as spotter:
    due = time.monotonic()
    while True:
        behind = 0
        for start in range(0, len(audio), CHUNK):
            due += CHUNK / SECOND
            time.sleep(max(due - time.monotonic(), 0))
            spotter.feed(audio[start : start + CHUNK])
            behind = max(behind, time.monotonic() - due)
        print(json.dumps([[each.label for each in heard], behind]), flush=True)
        heard.clear()
