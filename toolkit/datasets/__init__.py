"""Slices and pairs for training, scoring and calibration."""
