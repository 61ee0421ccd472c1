"""A kernel for one architecture, and the file format that cache entries and bundles share.

    magic (8 bytes) | version (4) | SHA-256 of the rest (32) | index size (4) | index | parts

Numbers are little-endian. The index is JSON. Each image has two parts, in the index's order: its
binary and its assembly, each compressed by zlib. Reading a file runs nothing from it.
"""

from __future__ import annotations

import hashlib
import io
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from memhammer.errors import CompileWarning
from memhammer.runtime.signature import Signature

Dim3 = tuple[int, int, int]
FORMAT = 1
_MAGIC = b"MEMHAMMR"
_HEAD = struct.Struct("<8sI32s")


class Image(Protocol):
    """All that a launch needs."""

    @property
    def name(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def block(self) -> Dim3: ...
    @property
    def dynamic_lds(self) -> int: ...
    @property
    def signature(self) -> Signature: ...
    @property
    def binary(self) -> bytes: ...
    @property
    def assembly(self) -> str: ...
    @property
    def warnings(self) -> tuple[CompileWarning, ...]: ...


@dataclass(frozen=True)
class StoredImage:
    name: str
    arch: str
    block: Dim3
    dynamic_lds: int
    signature: Signature
    parts: tuple[bytes, bytes] = field(repr=False)
    warnings: tuple[CompileWarning, ...] = ()

    @staticmethod
    def of(image: Image) -> StoredImage:
        parts = zlib.compress(image.binary), zlib.compress(image.assembly.encode())
        launch = image.block, image.dynamic_lds, image.signature
        return StoredImage(image.name, image.arch, *launch, parts, image.warnings)

    @property
    def binary(self) -> bytes:
        return zlib.decompress(self.parts[0])

    @property
    def assembly(self) -> str:
        return zlib.decompress(self.parts[1]).decode()


def _entry(image: StoredImage) -> dict[str, Any]:
    """Optional keys are left out where they say nothing."""
    entry = vars(image) | {
        "signature": image.signature.to_json(),
        "parts": [*map(len, image.parts)],
        "warnings": [*map(vars, image.warnings)],
    }
    return {key: value for key, value in entry.items() if value != []}


def encode(about: Mapping[str, Any], images: Mapping[str, StoredImage]) -> bytes:
    entries = {key: _entry(image) for key, image in images.items()}
    index = json.dumps({"about": about, "images": entries}).encode()
    parts = (part for image in images.values() for part in image.parts)
    body = b"".join([len(index).to_bytes(4, "little"), index, *parts])
    return _HEAD.pack(_MAGIC, FORMAT, hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> tuple[dict[str, Any], dict[str, StoredImage]]:
    """What `encode` was given. A ValueError's text continues a sentence about the file."""
    if not data.startswith(_MAGIC):
        raise ValueError("is damaged, or is not a file of memhammer's kernels")
    _, version, checksum = _HEAD.unpack_from(data.ljust(_HEAD.size))
    if hashlib.sha256(data[_HEAD.size :]).digest() != checksum:
        raise ValueError("is damaged: its checksum does not match its contents")
    if version != FORMAT:
        raise ValueError(f"has format version {version}, and this memhammer reads version {FORMAT}")
    body = io.BytesIO(data[_HEAD.size :])
    try:
        index = json.loads(body.read(int.from_bytes(body.read(4), "little")))
        return dict(index["about"]), {k: _read(entry, body) for k, entry in index["images"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"is damaged: its index cannot be read ({error!r})") from error


def _read(entry: Mapping[str, Any], body: io.BytesIO) -> StoredImage:
    (x, y, z), (binary, assembly) = entry["block"], map(body.read, entry["parts"])
    signature = Signature.from_json(entry["signature"])
    warnings = tuple(CompileWarning(**fields) for fields in entry.get("warnings", ()))
    launch = (x, y, z), entry["dynamic_lds"], signature
    return StoredImage(entry["name"], entry["arch"], *launch, (binary, assembly), warnings)
