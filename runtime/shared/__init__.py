"""What the service's processes have in common."""
