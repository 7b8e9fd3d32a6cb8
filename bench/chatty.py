"""`fleet`, with containers that each print a line a second. It has the same options."""

import sys

from bench import fleet

if __name__ == "__main__":
    sys.exit(fleet.main(["--chatty", *sys.argv[1:]]))
