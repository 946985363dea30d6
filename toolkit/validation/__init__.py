"""What an artifact is tested on, how far it deviates, and how far it may."""
