"""Opens what the user names as a model: a file, which may be remote, or a PyTorch source."""

from edgeproof.formats.downloads.download import Fetched, fetch_model
from edgeproof.progress import Progress


def fetch_source(source: str, progress: Progress, sha256: str | None = None) -> Fetched:
    return fetch_model(source, progress, sha256)
