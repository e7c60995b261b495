"""Makes faster files from a float model: repairs, and lower precisions."""
