"""`inferd bench` measures speed and size."""
