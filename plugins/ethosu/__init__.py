"""Arm's Ethos-U NPUs: their compiler, their devices and an emulator."""
