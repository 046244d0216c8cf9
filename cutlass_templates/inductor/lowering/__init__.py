"""The custom operators through which compiled code calls our kernels."""
