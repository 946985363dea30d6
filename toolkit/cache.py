"""Bytes that are slow to make, kept on disk under a hash of all that they depend on."""

import functools
import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

from toolkit.errors import ToolkitWarning

LIMIT_BYTES = 2 * 2**30
DIGEST_BYTES = 32
SUFFIX = ".toolkit-cache"


def folder() -> Path:
    return Path(os.environ.get("TOOLKIT_CACHE") or platformdirs.user_cache_dir("denoise-toolkit"))


def key(*parts: object, code: tuple[str, ...] = ()) -> str:
    """Hash `parts` with the files and folders of this package whose `code` decides the entry."""
    return hashlib.sha256(repr((_source_sha256(code), parts)).encode()).hexdigest()


def get(name: str) -> bytes | None:
    """Return an entry, or None if it is absent or damaged."""
    path = folder() / (name + SUFFIX)
    try:
        with path.open("rb") as file:
            digest, content = file.read(DIGEST_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):  # A read-only cache is still good.
        os.utime(path)
    return content if hashlib.sha256(content).digest() == digest else None


def put(name: str, content: bytes) -> None:
    try:
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(folder() / (name + SUFFIX))
    except OSError as error:
        warnings.warn(
            f"Cannot write the cache in {folder()} ({error.strerror}), so every start will be "
            "slow. Set TOOLKIT_CACHE to a folder that you can write.",
            ToolkitWarning,
            stacklevel=2,
        )
    _evict()


def drop(name: str) -> None:
    with suppress(OSError):  # It is absent, or the cache could never be written.
        (folder() / (name + SUFFIX)).unlink()


def _evict() -> None:
    with suppress(OSError):  # Another process may be evicting too.
        total = 0
        for path in sorted(folder().glob("*" + SUFFIX), key=os.path.getmtime, reverse=True):
            total += path.stat().st_size
            if total > LIMIT_BYTES:
                path.unlink()


@functools.cache
def _source_sha256(code: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for place in (Path(__file__).parent / name for name in code):
        for path in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            digest.update(path.read_bytes())
    return digest.hexdigest()
