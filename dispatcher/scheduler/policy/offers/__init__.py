"""Which types fit a container, and which of them can be had."""
