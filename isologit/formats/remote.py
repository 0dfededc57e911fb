"""The shapes and types of a Hub model's tensors, without downloading them where that can be avoided."""

from contextlib import suppress

from isologit.formats.hub import Location, download
from isologit.formats.lazy import Tensors, filled
from isologit.formats.safetensors import DTYPES
from isologit.formats.shards import read_weights


def remote_headers(location: Location) -> Tensors:
    from huggingface_hub import get_safetensors_metadata

    assert location.repo
    # Pickles have no header to fetch, and offline the cache may serve. The download explains any other failure.
    with suppress(Exception):
        files = get_safetensors_metadata(location.repo, revision=location.revision).files_metadata.values()
        return {
            name: filled(tuple(info.shape), DTYPES[info.dtype]) for file in files for name, info in file.tensors.items()
        }
    return read_weights(download(location.repo, location.revision).folder)
