"""Plan -> Record."""
