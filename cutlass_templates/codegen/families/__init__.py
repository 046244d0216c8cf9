"""The kernel families, and the registry through which they compete."""
