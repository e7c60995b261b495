"""One module or package a runtime. `base` says what it holds."""
