"""Files written by `torch.save`, opened through torch's allow-list so that none of their code runs."""

import errno
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from isologit.errors import InputError, first_line
from isologit.formats.lazy import Tensors
from isologit.formats.mapped import lazy_views


def read_pickle(path: Path) -> Mapping[str, Any]:
    try:
        is_zip = zipfile.is_zipfile(path)  # files from before torch 1.6 are not, and cannot be mapped
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                    raise ValueError("it is compressed, which torch.save never does")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # a damaged pickle can fail in any way
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} would run code when loaded ({refused[1]:.200}), so it was not opened. "
                "Save only the tensors, with torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(f"{path} is not a whole torch file: {first_line(error)}. Copy or download it again.") from None
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}. Save model.state_dict() instead.")
    return content


def state_tensors(state: Mapping[Any, Any], path: Path) -> Tensors:
    tensors = {str(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        # A stride of zero lets a few stored bytes claim any size.
        plain = tensor.layout == torch.strided and not tensor.is_meta
        if not plain or (tensor.nbytes > tensor.untyped_storage().nbytes() and tensor.nbytes > path.stat().st_size):
            raise InputError(f"{name!r:.200} in {path} claims more values than are stored. Save dense tensors.")
    return lazy_views(tensors)


def read_state_dict(path: Path) -> Tensors:
    return state_tensors(read_pickle(path), path)


def write_state_dict(path: Path, state: Mapping[str, torch.Tensor]) -> None:
    with torch_write_errors():
        torch.save(state, path)


@contextmanager
def torch_write_errors() -> Iterator[None]:
    """torch's archive writer reports a failed write as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if "inline_container" not in str(error):
            raise
        raise OSError(errno.ENOSPC, first_line(error)) from None
