"""What stands behind `Client` and `Session`."""
