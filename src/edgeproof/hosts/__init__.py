"""The machines that run candidates."""
