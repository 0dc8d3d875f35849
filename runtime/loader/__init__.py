"""Finding and importing plugins."""
