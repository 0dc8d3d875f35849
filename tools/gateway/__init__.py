"""`inferd gateway` serves engines over HTTP."""
