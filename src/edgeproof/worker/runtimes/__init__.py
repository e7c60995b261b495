"""One file a runtime. `base` says what such a file holds."""
