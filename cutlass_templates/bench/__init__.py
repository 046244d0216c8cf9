"""Checking and timing kernels."""
