"""Which sample comes when: pure functions of the seed and a position. Nothing here reads a file."""
