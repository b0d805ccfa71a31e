"""Shows what FA costs and what it buys."""
