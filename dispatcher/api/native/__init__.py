"""The routes below /api/v1, a module for each subject, and what only they need."""
