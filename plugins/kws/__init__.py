"""Keyword spotting. `inferd.sdk.kws` has its client."""
