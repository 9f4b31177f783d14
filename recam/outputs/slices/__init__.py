"""What a slice of results is called, and which columns it has."""
