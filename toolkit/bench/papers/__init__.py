"""Reproduces the papers' tables."""
