"""The readers that several model formats share."""
