"""From a job file or a command line to containers, with their files and stdin."""
