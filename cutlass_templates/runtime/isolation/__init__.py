"""Gives a new binary its first run in a separate process."""
