"""`edgeproof convert`: makes files in other formats, and keeps those that pass against their source."""
