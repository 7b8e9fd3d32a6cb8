"""GA4GH TES 1.1. A task is a container whose spec also holds the task's document."""
