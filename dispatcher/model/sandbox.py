"""What a sandbox gets unless it says otherwise."""

INACTIVITY_S = 900.0

# A shell, since a bare `sleep` as PID 1 would not reap what an exec leaves behind.
KEEP_UP = ("sh", "-c", "trap 'exit 143' TERM; sleep 2147483647 & wait $!")
