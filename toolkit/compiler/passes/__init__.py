"""Faster forms of a network, made from a copy. `manager` runs them in order."""
