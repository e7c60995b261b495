"""What it means for two answers to agree, one module a task."""
