"""Several users on one fleet."""
