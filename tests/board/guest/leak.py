"""Sends the leaky engine a word so many times, and prints each different ending."""

import sys

from inferd.sdk import Client, InferdError

endings = set()
with Client(timeout=600) as client, client.prepare("leaky") as session:
    for _ in range(int(sys.argv[2])):
        try:
            session.process(sys.argv[1].encode()).free()
        except InferdError as error:
            endings.add(f"{type(error).__name__}: {error}")
        else:
            endings.add("answered")
    session.process(b"nothing").free()
print(*sorted(endings), sep="\n")
