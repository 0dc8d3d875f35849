"""`inferd profile` shows where a request's time goes."""
