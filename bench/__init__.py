"""Benchmarks. Run them alone on a quiet machine: `python -m bench [NAME...]`."""
