"""Answering a dispatcher's requests about attempts, and handing new ones to supervisors."""
