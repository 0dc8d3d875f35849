"""Reading Ethos-U command streams, and running them in numpy."""
