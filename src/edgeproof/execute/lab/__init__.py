"""Runs on several hosts, and finishing a run: parts that are measured apart, and merged into one record."""
