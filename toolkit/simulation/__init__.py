"""Noise added to clean images: low-dose CT, and simpler kinds for other images."""
