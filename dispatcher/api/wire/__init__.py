"""Bodies in, and replies and errors out, in bounded time and memory."""
