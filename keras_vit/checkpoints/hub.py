"""Fetches a checkpoint's files from the Hugging Face hub, through its cache."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from keras_vit.checkpoints.tensors import ADAPTER, PICKLES, read_json
from keras_vit.config import warn

# The client and its downloader report their use to the hub, unless these say otherwise. The
# client reads its variable when it is imported, which another library may have done already.
constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ["HF_XET_TELEMETRY_ENABLED"] = "0"

_COMMIT = re.compile("[0-9a-f]{40}")
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([\w./-]+?))?/?")
_CONVERSION_BOT = "SFconvertbot"


class Repository:
    """A hub repository, as `Files`. Whatever was fetched once also works offline."""

    def __init__(self, address: str) -> None:
        parts = _ADDRESS.fullmatch(address)
        if not parts:
            raise ValueError(
                f'A hub address is "hf://owner/name" or "hf://owner/name@revision". '
                f"Received {address!r}."
            )
        self.repository, self.revision = parts.groups()
        self.name = f"hf://{self.repository}"

    def find(self, file: str, optional: bool = False) -> Path | None:
        is_pinned = _COMMIT.fullmatch(self.revision or "")
        cached = self._cached(file)
        if cached and (is_pinned or self._outage):
            return Path(cached) if isinstance(cached, str) else None
        if self._outage:
            if optional:
                return None
            raise self._failure(file, self._outage) from self._outage
        try:
            path = huggingface_hub.hf_hub_download(self.repository, file, revision=self.revision)
        except errors.LocalEntryNotFoundError as error:
            # A mirror answers for a file that it does not hold with a plain 404, or forbids it.
            status = _status(error.__cause__)
            if optional:
                is_absent = status in (403, 404)
            else:
                is_absent = status == 404 and file != "config.json"
            if cached or is_absent:
                return None
            raise self._failure(file, error) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The HTTP client's errors have no common base across versions.
            raise self._failure(file, error) from error
        return Path(path)

    def _cached(self, file: str) -> Any:
        """Returns a path, `None` if the cache cannot tell, or a sentinel for a missing file."""
        return huggingface_hub.try_to_load_from_cache(self.repository, file, revision=self.revision)

    @functools.cached_property
    def _outage(self) -> Exception | None:
        """The connection error, if the hub is unreachable and the checkpoint is in the cache.

        This makes one request. A download would retry for half a minute for each missing file.
        """
        if not any(isinstance(self._cached(file), str) for file in ("config.json", ADAPTER)):
            return None
        try:
            self._checksum("config.json", self.revision)
        except Exception as error:
            return None if _status(error) in (401, 403, 404) else error
        return None

    def has(self, file: str) -> bool:
        if cached := self._cached(file):
            return isinstance(cached, str)
        try:
            return self._checksum(file, self.revision) is not None
        except Exception as error:
            if not self._conversion_record().exists():
                raise self._failure(file, error) from error
            return file in PICKLES  # A conversion was only ever looked for if there is a pickle.

    def converted(self) -> "Repository | None":
        """Finds the pull request in which the hub's own bot converted these very weights."""
        record = self._conversion_record()
        try:
            requests = huggingface_hub.get_repo_discussions(
                self.repository,
                author=_CONVERSION_BOT,
                discussion_type="pull_request",
                discussion_status="open",
            )
            files = self._pickles()
            checksums = [self._checksum(file, self.revision) for file in files]
            for request in requests:
                revision = request.git_reference
                if revision and checksums == [self._checksum(file, revision) for file in files]:
                    break
            else:
                with contextlib.suppress(OSError):  # An earlier conversion is of older weights.
                    record.unlink()
                return None
        except Exception as error:
            revision = record.read_text() if record.exists() else None
            if revision is None:
                warn(str(self._failure("the list of converted copies", error)))
        if revision is None or revision == self.revision:
            return None
        with contextlib.suppress(OSError):  # The record only serves later, offline use.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(revision)
        return Repository(f"{self.name}@{revision}")

    def _pickles(self) -> list[str]:
        """Lists the shards too, since retraining changes them but not their index."""
        index = self.find(PICKLES[1])
        shards = set(read_json(index)["weight_map"].values()) if index else set()
        return [*PICKLES, *sorted(shards)]

    def _checksum(self, file: str, revision: str | None) -> str | None:
        address = huggingface_hub.hf_hub_url(self.repository, file, revision=revision)
        try:
            return huggingface_hub.get_hf_file_metadata(address).etag
        except errors.EntryNotFoundError:
            return None

    def _conversion_record(self) -> Path:
        name = f"{self.repository}@{self.revision or 'main'}".replace("/", "--")
        return Path(constants.HF_ASSETS_CACHE, "keras_vit", "conversions", name)

    def _failure(self, file: str, error: Exception) -> OSError:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        reason = getattr(cause, "server_message", None) or str(cause or error)
        reason = reason.strip().partition("\n")[0].rstrip(".")
        if isinstance(error, errors.GatedRepoError):
            advice = (
                f"It is gated: sign in at https://huggingface.co/{self.repository}, accept its "
                "terms and wait until access is granted. Then run `hf auth login`, or set "
                "HF_TOKEN, which Colab and Kaggle keep among their secrets. "
                f"The hub says: {reason}"
            )
        elif isinstance(error, errors.RepositoryNotFoundError):
            advice = "There is no such repository. Check its name, or set HF_TOKEN if it is private"
        elif isinstance(error, errors.RevisionNotFoundError):
            advice = f"It has no revision {self.revision}"
        elif constants.HF_HUB_OFFLINE:
            advice = "It is not in the cache, and HF_HUB_OFFLINE is set"
        elif _status(cause) in (401, 403):
            advice = (
                f"The hub refused with {_status(cause)}: {reason}. Check the permissions of your "
                "token, from HF_TOKEN or `hf auth login`"
            )
        else:
            advice = (
                f"{type(cause or error).__name__}: {reason}. Check the name and the connection (on "
                "Kaggle, turn Internet on), or pass a folder that holds the checkpoint"
            )
        return OSError(f"Could not download {file} from {self.name}. {advice}.")


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
