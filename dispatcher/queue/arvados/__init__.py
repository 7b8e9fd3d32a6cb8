"""The queue of an Arvados cluster, reached through its container API."""
