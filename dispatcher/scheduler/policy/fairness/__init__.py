"""Each user's share, quota and turn."""
