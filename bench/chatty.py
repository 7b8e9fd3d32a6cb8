"""`fleet`, with containers that each print a line a second. It has the same options."""

import sys

from bench import fleet


def main() -> int:
    return fleet.main(["--chatty", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
