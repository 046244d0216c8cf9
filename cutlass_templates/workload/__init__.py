"""Workload files: their rows, reading them, and recording them. Nothing here imports torch."""
