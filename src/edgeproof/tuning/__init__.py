"""`edgeproof tune`: many short runs to find the best candidate, and a fresh one to confirm it."""
