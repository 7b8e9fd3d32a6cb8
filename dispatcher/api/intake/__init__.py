"""What a request may hold, and who may ask for it."""
