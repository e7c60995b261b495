"""The micro-benchmark suite: small generated networks that show what single layers cost on a device."""
