"""Running compiled models on Ethos-U devices."""
