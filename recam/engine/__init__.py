"""The jobs, and all that knows Ray."""
