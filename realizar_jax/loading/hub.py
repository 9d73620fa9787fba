"""A repository on the Hugging Face Hub, with its local cache standing in when the hub cannot be reached."""

import functools
from collections.abc import Collection, Iterable
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from realizar_jax.errors import FileError
from realizar_jax.formats.files import Opener, map_file

TIMEOUT_SECONDS = 10
_FIRST_BYTES = 1 << 16

# The client cannot connect with a timeout of over 2**31 ms, which is how some environments say "never".
hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)


class Repository:
    """Failures are caught broadly, because the client passes on those of whichever HTTP library it uses."""

    def __init__(self, repo_id: str) -> None:
        self._id = repo_id
        self._snapshot: Path | None = None
        self._commit: str | None = None
        self._open_remote = functools.cache(self._remote)
        self.offline = False
        try:
            info = hub.model_info(repo_id, timeout=TIMEOUT_SECONDS)
            self._commit, self.names = info.sha, [file.rfilename for file in info.siblings or ()]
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

    def peek(self, names: Collection[str]) -> tuple[Path, Opener]:
        """A folder, and a way to open these files in it, with no download: from the cache, or else by parts."""
        cached = (hub.try_to_load_from_cache(self._id, name, revision=self._commit) for name in names)
        if self.offline or all(isinstance(path, str) for path in cached):
            return self.fetch(names), map_file
        return Path(self._id), self._open_remote

    def _remote(self, path: Path) -> "RemoteFile":
        return RemoteFile(path, hub.hf_hub_url(self._id, path.relative_to(self._id).as_posix(), revision=self._commit))

    def _download(self, name: str) -> None:
        # The first file settles the commit. Later ones cannot come from another, and cost no request once cached.
        commit = self._snapshot.name if self._snapshot else None
        try:
            path = Path(hub.hf_hub_download(self._id, name, revision=commit))
        except Exception as error:
            raise FileError(f"{self._id}: cannot download {name}: {_explain(error)}") from error
        self._snapshot = path.parents[name.count("/")]


class RemoteFile:
    """A file on the hub that is read by ranged requests. What has been read from its start onwards is kept."""

    def __init__(self, path: Path, url: str) -> None:
        self._path, self._url = path, url
        self._head, self._size = self._request(0, _FIRST_BYTES)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> bytes:
        start, stop, _ = span.indices(self._size)
        if len(self._head) < start < stop:
            return self._request(start, stop)[0]
        if start <= len(self._head) < stop:
            self._head += self._request(len(self._head), stop)[0]
        return self._head[start:stop]

    def _request(self, start: int, stop: int) -> tuple[bytes, int]:
        """These bytes, and the size of the file."""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            with hub.get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
            ) as response:
                hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise ConnectionError("the server does not send parts of files")
                return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])
        except Exception as error:
            raise FileError(f"cannot read the header of {self._path}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "the repository is gated (accept its terms on the hub, then run `hf auth login`)"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such repository (for a private one, run `hf auth login`)"
    if isinstance(error, HFValidationError):
        return "it is not a valid hub id"
    return f"the request to the hub failed ({type(error).__name__}: {' '.join(str(error).split())})"
