"""These scripts take measurements of recam, and are no part of the package."""
