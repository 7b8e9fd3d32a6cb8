"""What the past says of runtimes, idle time and preemptions."""
