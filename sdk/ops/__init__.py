"""Vector operators."""
