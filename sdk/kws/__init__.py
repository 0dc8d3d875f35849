"""Keyword spotting: feed audio, and be called with the words that were heard.

This is the SDK of an asynchronous, stateful plugin. It has one request in flight, so after a
failure it knows where in its own stream the engine's next one begins, and times stay true.
"""

from inferd.sdk.kws._spotter import BEGIN, END, LIVE_CHUNK, PLUGIN, Detection, KeywordSpotter

__all__ = ["BEGIN", "END", "LIVE_CHUNK", "PLUGIN", "Detection", "KeywordSpotter"]
