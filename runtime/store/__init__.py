"""The files that engines have accepted."""
