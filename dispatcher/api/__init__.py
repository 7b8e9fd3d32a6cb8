"""The HTTP API. `app` puts it together, and `routing` says how a route is declared."""
