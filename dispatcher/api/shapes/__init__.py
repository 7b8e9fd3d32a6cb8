"""The shapes of replies, for the OpenAPI document.

Handlers build plain dicts, which need no validation. A test holds the two together.
"""
