"""Pure functions from raw values to conclusions."""
