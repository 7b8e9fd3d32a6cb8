"""Warm pools: room that is kept ready for an environment."""
