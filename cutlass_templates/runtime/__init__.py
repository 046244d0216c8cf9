"""Binding tensors to a built kernel, and launching it."""
