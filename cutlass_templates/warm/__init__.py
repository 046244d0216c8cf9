"""Filling the cache ahead of time, shipping it, and looking after it."""
