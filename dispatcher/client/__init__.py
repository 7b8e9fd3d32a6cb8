"""The HTTP client behind both the commands and `crunch_dispatch`."""
