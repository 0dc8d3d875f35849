"""Benchmarks for inferd's developers: `python -m benchmarks [SECTION...] --data DIR`.

Each module here is a section, and has `measure(settings)`, which yields figures.
"""
