"""Classical methods without weights."""
