"""The node runner: standard library only, for Python 3.9 and later.

Begin at `cli`. A request goes through `serving` to a supervisor (`supervising`), which runs it on
one of the `engines`. All that they know of each other is on disk, in `state`.
"""
