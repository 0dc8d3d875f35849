"""`inferd stress` loads an engine, checks every answer, and looks for leaks."""
