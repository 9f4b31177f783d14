"""What is worked out from finished runs, with no model."""
