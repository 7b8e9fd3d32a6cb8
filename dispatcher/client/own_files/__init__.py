"""The user's own files, which a client uploads to a server and downloads from it."""
