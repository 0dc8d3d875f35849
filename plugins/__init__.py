"""Everything that knows a model format, a device or an algorithm."""
