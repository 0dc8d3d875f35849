"""`inferd dump` records and compares layers."""
