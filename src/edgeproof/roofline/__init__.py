"""A device profile: fitted to the times of small networks, and used to estimate those of real ones."""
