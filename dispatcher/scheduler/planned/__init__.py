"""Submissions that name a strategy, and are placed all at once."""
