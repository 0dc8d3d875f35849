"""The service itself: supervisor, server and worker."""
