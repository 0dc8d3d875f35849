"""Plugins that are written in C."""
