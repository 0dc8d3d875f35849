"""The server: the process that admits clients and introduces them to workers."""
