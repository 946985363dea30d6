"""Reads checkpoints and users' code, and puts a model together from them."""
