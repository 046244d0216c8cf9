"""The passes that propose rewrites, and the driver that checks, times and applies them."""
