"""Files at absolute paths. The attempt's `work` then mirrors the container's root directory.

So `/data/in.txt` is `work/data/in.txt` on the node, and each step gets parts of that tree mounted.
"""
