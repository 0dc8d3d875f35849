"""The supervisor: the process that starts and reaps all the others."""
