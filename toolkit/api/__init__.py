"""The functions behind the commands that work on models and files."""
