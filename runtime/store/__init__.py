"""The files that engines have accepted.

Files can be overwritten at any time, with anything. So an engine's first worker copies what it
reads into a new version in the store, and notes it in a snapshot. Every later worker starts from
that version. A reload compares it with the disk, and replaces it as a whole or not at all.
"""
