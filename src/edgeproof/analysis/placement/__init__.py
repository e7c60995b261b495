"""Where a row ran, and where its time went."""
