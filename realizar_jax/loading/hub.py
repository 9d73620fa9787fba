"""A repository on the Hugging Face Hub, with its local cache standing in when the hub cannot be reached."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from realizar_jax.errors import FileError

TIMEOUT_SECONDS = 10


class Repository:
    """Failures are caught broadly, because the client passes on those of whichever HTTP library it uses."""

    def __init__(self, repo_id: str) -> None:
        self._id = repo_id
        self._snapshot: Path | None = None
        self.offline = False
        try:
            self.names = [file.rfilename for file in hub.model_info(repo_id, timeout=TIMEOUT_SECONDS).siblings or ()]
        except Exception as error:
            try:
                snapshot = Path(hub.snapshot_download(repo_id, allow_patterns=[], local_files_only=True))
            except (LocalEntryNotFoundError, HFValidationError):
                raise FileError(f"{repo_id} is not a local file or folder, and {_explain(error)}") from error
            self._snapshot, self.offline = snapshot, True
            self.names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def fetch(self, names: Iterable[str]) -> Path:
        """Download these files unless they are cached, and return the folder that holds the repository."""
        for name in names:
            if name not in self.names:
                where = "was not downloaded, and the hub cannot be reached" if self.offline else "is not on the hub"
                raise FileError(f"{self._id}: {name} {where}")
            if not self.offline:
                self._download(name)
        if self._snapshot is None:
            raise FileError(f"{self._id} has none of the files that are needed")
        return self._snapshot

    def _download(self, name: str) -> None:
        # The first file settles the commit. Later ones cannot come from another, and cost no request once cached.
        commit = self._snapshot.name if self._snapshot else None
        try:
            path = Path(hub.hf_hub_download(self._id, name, revision=commit))
        except Exception as error:
            raise FileError(f"{self._id}: cannot download {name}: {_explain(error)}") from error
        self._snapshot = path.parents[name.count("/")]


def _explain(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "the repository is gated (accept its terms on the hub, then run `hf auth login`)"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such repository (for a private one, run `hf auth login`)"
    if isinstance(error, HFValidationError):
        return "it is not a valid hub id"
    return f"the request to the hub failed ({type(error).__name__}: {' '.join(str(error).split())})"
