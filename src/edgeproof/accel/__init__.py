"""Test vectors for accelerator designers: writing them from a model, and replaying them on a back end."""
