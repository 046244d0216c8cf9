"""From source to a stored binary. Nothing here needs torch or a GPU."""
