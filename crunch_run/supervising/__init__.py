"""What a supervisor does: it runs an attempt's steps, and ends all their processes."""
