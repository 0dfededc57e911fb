"""Turn a Hub id or a local path into a folder, downloading only the files that are needed."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from isologit.errors import InputError, first_line
from isologit.formats.file_names import ADAPTER_CONFIG, CONFIG, MANIFEST
from isologit.formats.files import cached_repository
from isologit.formats.shards import entry_point, shard_names
from isologit.formats.side_files import is_side_file
from isologit.terminal import notice

_REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".json", ".onnx", ".pt2")
_CONFIGS = (CONFIG, MANIFEST)

Source = str | os.PathLike[str]
Fetch = Callable[[str], Path]
Wanted = Callable[[list[str], Fetch], None]
"""Given the names in a repository, fetches those that it needs."""


@dataclass(frozen=True)
class Location:
    folder: Path
    file: Path | None = None  # set where a file was named in place of its folder
    repo: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        cached = cached_repository(self.folder)
        return self.repo or (cached.name.rpartition("--")[2] if cached else self.folder.resolve().name)


def tokenizer_only(names: list[str], fetch: Fetch) -> None:
    for name in names:
        if is_side_file(name) or name in _CONFIGS:
            fetch(name)


def whole_model(names: list[str], fetch: Fetch) -> None:
    entry = entry_point(names, "The repository")
    tokenizer_only(names, fetch)
    for shard in shard_names(fetch(entry).parent, entry):
        if shard not in names:
            raise InputError(f"The repository's index names {shard!r:.200}, which it lacks. Use another revision.")
        fetch(shard)


def locate(source: Source, revision: str | None = None, wanted: Wanted = whole_model) -> Location:
    text, path = os.fspath(source), Path(os.path.expanduser(source))  # noqa: PTH111  # pathlib's raises on an unknown user
    if text and os.path.exists(path):  # noqa: PTH110  # and on a name that is too long
        if revision:
            raise InputError(f"{text} is a local path, which has no revisions. Leave out --revision.")
        return Location(path) if path.is_dir() else Location(path.parent, path)
    in_local_folder = "/" in text and path.parent.is_dir()  # a slip in `runs/x` must not fetch a stranger's model
    if not isinstance(source, str) or not _REPO_ID.fullmatch(text) or text.endswith(_FILE_SUFFIXES) or in_local_folder:
        raise InputError(f"The path {text!r} does not exist. Check its spelling and the current folder.")
    try:
        return download(text, revision, wanted)
    except InputError as error:
        raise InputError(f"The path {text!r} does not exist here, so it was taken for a Hub id. {error}") from None


def download(repo: str, revision: str | None, wanted: Wanted = whole_model) -> Location:
    """Every file comes from the one commit that the revision names now."""
    from huggingface_hub import hf_hub_download

    online = True
    if not _REPO_ID.fullmatch(repo):
        raise InputError(f"{repo!r:.200} is not a Hub id. Name the source yourself.")
    try:
        commit, names, online = _listing(repo, revision)
        fetched: list[Path] = []

        def fetch(name: str) -> Path:
            path = Path(hf_hub_download(repo, name, revision=commit, local_files_only=not online))
            fetched.append(path.parents[name.count("/")])
            return path

        wanted(names, fetch)
    except InputError:
        if online:
            raise
        raise InputError(
            f"The Hub cannot be reached, and the cache has only part of {repo}. Connect and try again."
        ) from None
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise InputError(_explain(error, repo, revision)) from None
    if not fetched:
        raise InputError(f"{repo} has none of the files that are needed. Check the id.")
    return Location(fetched[0], repo=repo, revision=commit)


def _listing(repo: str, revision: str | None) -> tuple[str, list[str], bool]:
    """The commit, its file names, and whether the Hub answered."""
    from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=10)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:
        for name in (*_CONFIGS, ADAPTER_CONFIG, "tokenizer.json"):
            if isinstance(cached := try_to_load_from_cache(repo, name, revision=revision), str):
                folder = Path(cached).parent
                if not constants.HF_HUB_OFFLINE:
                    notice(f"The Hub did not answer, so the cached copy of {repo} is used.")
                return folder.name, [path.relative_to(folder).as_posix() for path in folder.rglob("*")], False
        raise InputError(
            f"The Hub cannot be reached ({_without_secrets(error)}), and {repo} is not in the cache. "
            "Connect and try again, or name a local folder."
        ) from None
    names, commit = [sibling.rfilename for sibling in info.siblings or []], str(info.sha)
    # Downloads by commit leave no record of the branch, and an offline run needs one.
    for name in (*_CONFIGS, ADAPTER_CONFIG):
        if name in names and not str(try_to_load_from_cache(repo, name, revision=revision)).count(commit):
            hf_hub_download(repo, name, revision=revision)
    return commit, names, True


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"The Hub has no repository {repo} that you may read. Check the spelling, or run `hf auth login`."
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}. Give a branch, tag or commit that exists."
    return f"The download of {repo} did not finish ({_without_secrets(error)}). Run the command again."


def _without_secrets(error: Exception) -> str:
    """HTTP errors quote headers and signed addresses."""
    from huggingface_hub import get_token

    text = re.sub(r"(Bearer|https?://)\s*\S+", "...", first_line(error))
    return text.replace(token, "...") if (token := get_token()) else text
