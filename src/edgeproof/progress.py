"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

# Called with the current step, and the fraction of it that is done.
Progress = Callable[[str, float], None]


class Announcement(str):
    """A step's text that the user should see once, and that should stay on the screen."""


# The environment variable with the seconds between two lines of progress in a log.
LOG_SECONDS_SETTING = "EDGEPROOF_PROGRESS_SECONDS"


def no_progress(doing: str, share: float) -> None:
    pass
