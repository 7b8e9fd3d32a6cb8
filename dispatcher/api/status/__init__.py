"""What runs, what waits and why, what it costs, and what is wrong."""
