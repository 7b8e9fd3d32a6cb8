"""Nodes that run Arvados's own crunch-run."""
