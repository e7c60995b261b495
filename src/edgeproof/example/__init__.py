"""The demo model, a small shape classifier, and the pictures it was trained on."""
