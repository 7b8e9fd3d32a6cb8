"""Getting images onto the node, and off it again. docs/images.md has the rules."""

from crunch_run.images.cache import Image, digest_of, ensure, evict
from crunch_run.images.command import Interrupted, Program

__all__ = ["Image", "Interrupted", "Program", "digest_of", "ensure", "evict"]
