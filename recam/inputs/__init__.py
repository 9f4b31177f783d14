"""From users' files to checked rows."""
