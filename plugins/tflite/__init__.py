"""TFLite models, and LiteRT."""
