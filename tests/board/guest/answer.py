"""Prints the CRC-32 of what each engine that its arguments name answers to a row of ones."""

import sys
import zlib

import numpy as np

from inferd.sdk import Client

with Client(timeout=300) as client:
    for name in sys.argv[1:]:
        with client.prepare(name) as session:
            print(zlib.crc32(session.infer(np.ones(session.inputs[0].shape, np.float32)).tobytes()))
