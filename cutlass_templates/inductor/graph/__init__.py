"""Reads a post-grad FX graph: nodes, shapes, broadcasts, and what a rewrite may do."""
