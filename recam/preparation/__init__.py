"""`recam data`: fetching, checking, resharding and generating input."""
