"""The Python API. Each command is a thin layer over one of these functions."""
