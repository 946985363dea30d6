"""Faster forms of a network, in the precisions that it is given. The original is never changed."""
