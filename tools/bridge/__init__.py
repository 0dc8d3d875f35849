"""`inferd bridge` serves engines in other programs' protocols."""
