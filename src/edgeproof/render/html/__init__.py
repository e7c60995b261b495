"""A run as one HTML file, without scripts, that needs no other file."""
