"""Where the money went. `billing`, `sizing` and `tally` are pure."""
