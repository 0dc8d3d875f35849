"""Reading Ethos-U command streams, and running them in numpy.

`payload` finds the commands. `stream`, `registers` and `decoder` turn them into the operations of
`operations`, with `u55` for the U55 and U65, and `u85`. `weights` and each product's own module
decompress the weights. `machine` plans and runs the operations, with the remaining modules.

An operation says what to compute in the same terms for every product, so the arithmetic does not
know which NPU it emulates. Each operation is planned once. The plan uses floats, which numpy
multiplies fastest, only where a bound on the values proves that they stay exact.
"""
