"""Serving a model as it is: tensors in, and tensors out."""
