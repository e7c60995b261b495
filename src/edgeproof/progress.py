"""How long work tells its caller where it stands."""

from collections.abc import Callable

# Called with what is being done, and the share of it that is done.
Progress = Callable[[str, float], None]

# The environment variable with the seconds between two lines of progress in a log.
LOG_SECONDS_SETTING = "EDGEPROOF_PROGRESS_SECONDS"


def no_progress(doing: str, share: float) -> None:
    pass
