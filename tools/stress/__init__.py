"""`inferd stress`."""
