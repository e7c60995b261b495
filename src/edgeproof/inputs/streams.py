"""Streams."""


class Stream:
    pass
