"""One function a command, which adds its flags. Only the standard library is imported, so --help is quick."""
