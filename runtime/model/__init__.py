"""Opening a model, choosing its backends and running its parts."""
