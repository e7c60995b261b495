"""What image models ship with: the preprocessing that their metadata or side files describe."""
