"""From the user's files, or from nothing, to the exact tensors that each variant takes."""
