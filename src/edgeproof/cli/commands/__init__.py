"""One function a command: flags in, output and an exit code out."""
