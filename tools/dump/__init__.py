"""`inferd dump`."""
