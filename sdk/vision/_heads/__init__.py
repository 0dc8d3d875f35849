"""The heads of detectors and pose models: a class and a file for each form of outputs.

Outputs of one shape have many meanings, so a shape only makes a head a candidate. The head must
then prove itself on a trial picture. `choice` lists the heads, and says what counts as evidence.
"""
