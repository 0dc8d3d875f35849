"""`inferd bridge wyoming`: engines as services of Home Assistant. Each service is a module."""
