"""The runner's directory, and each kind of file in it. Servers and supervisors meet here."""
