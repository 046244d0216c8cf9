"""Times our kernels against the baseline, and selects which one runs."""
