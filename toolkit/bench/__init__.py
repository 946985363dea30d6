"""Counting, timing and comparing with plain runtimes."""
