"""Uploading a release to the Hugging Face Hub."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors
from huggingface_hub.utils import validate_repo_id

from compress.errors import CompressError, first_line


class Repository:
    """Where a release is to go. It is checked at once, but made only when there are files.

    Args:
        name: "owner/name", or a name in the account of the user who is logged in.
        public: Whether everyone may see the files.
    """

    def __init__(self, name: str, public: bool) -> None:
        self._api, self._public = HfApi(), public
        self.name = name.strip().removeprefix(f"{self._api.endpoint}/").rstrip("/")
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError:
            raise CompressError(f"--push {name!r} is no repository: write owner/name") from None
        with self._naming_failure():
            user = self._api.whoami()["name"]
            if "/" not in self.name:
                self.name = f"{user}/{self.name}"
            self._check_visibility()

    def upload(self, folder: Path, files: list[str]) -> str:
        """Uploads these files of the folder, and returns the repository's address."""
        with self._naming_failure():
            url = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            self._check_visibility()  # It may have changed during the work.
            patterns = [glob.escape(name) for name in files]
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=patterns,
                commit_message="Add the compressed model",
            )
        return str(url)

    def _check_visibility(self) -> None:
        try:
            is_private = self._api.model_info(self.name).private
        except errors.RepositoryNotFoundError:
            return
        if not is_private and not self._public:
            raise CompressError(f"{self.name} is public: pass --public, or push to another name")
        if is_private and self._public:
            raise CompressError(
                f"{self.name} is private, and --public would show all that it holds: "
                "change that in its settings, or leave out --public"
            )

    @contextmanager
    def _naming_failure(self) -> Iterator[None]:
        try:
            yield
        except CompressError:
            raise
        except Exception as error:  # Each version of the library has other transports.
            raise CompressError(
                f"cannot push to {self.name} ({first_line(error)}): check the connection and "
                "`hf auth login`, and run the same command again"
            ) from error
