"""The metrics, and the counts that are kept for them."""
