"""A worker: the process that runs one instance of a plugin."""
