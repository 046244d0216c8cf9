"""Frozen values that describe the work. Nothing here imports torch."""
