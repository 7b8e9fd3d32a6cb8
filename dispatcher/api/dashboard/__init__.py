"""The dashboard: its files, its login, and the routes that only it reads."""
