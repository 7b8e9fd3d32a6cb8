"""Trees of files on a local disk, as both a server and its clients read and write them."""
