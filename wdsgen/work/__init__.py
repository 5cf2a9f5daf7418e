"""What one unit of `tokens`, `docs` or `qa` does."""
