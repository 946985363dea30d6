"""Reduced precision within an error budget."""
