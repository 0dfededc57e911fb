"""The tokenizer, chat template and generation config, which travel with the weights."""

import codecs
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isologit.formats.files import member, read_json, write_json

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_CONFIG = "generation_config.json"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")
_PATTERNS = (*TOKENIZERS, *_SETTINGS, GENERATION_CONFIG, "merges.txt", "chat_template.jinja")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"


def is_side_file(name: str) -> bool:
    return name in _PATTERNS or (fnmatch(name, _MORE_TEMPLATES) and name.count("/") == 1)


def side_files(folder: Path) -> dict[str, Path]:
    names = [
        path.relative_to(folder).as_posix() for glob in (*_PATTERNS, _MORE_TEMPLATES) for path in folder.glob(glob)
    ]
    return {name: member(folder, name) for name in names}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZERS)


def generation_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder, GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}


def copy_side_files(files: dict[str, Path], folder: Path) -> None:
    """Copy byte for byte, less what an editor added and transformers cannot read."""
    for name, source in files.items():
        content, target = source.read_bytes(), folder / name
        target.parent.mkdir(exist_ok=True)
        if name in (*_SETTINGS, GENERATION_CONFIG):
            settings = read_json(source.parent, name)
            if not content.startswith(b"{") or b"\0" in content:
                write_json(target, settings)
                continue
        target.write_bytes(content.removeprefix(codecs.BOM_UTF8))
