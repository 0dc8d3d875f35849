"""`inferd gateway`."""
