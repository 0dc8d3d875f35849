"""`inferd plugins`."""
