"""Runs a language model with a cache: its text, its checks by teacher forcing, and its timing."""
