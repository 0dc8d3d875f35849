"""The image plugins. `inferd.sdk.vision` has their clients."""
