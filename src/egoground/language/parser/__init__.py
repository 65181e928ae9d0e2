"""Rule-based parser from a sentence to a `Query`."""
