"""The saved-file format: a zip archive of a JSON manifest and safetensors. See docs/saved-files.md."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dubio._version import __version__
from dubio.core.errors import InputError, warn
from dubio.core.files import write_whole
from dubio.core.progress import note
from dubio.core.records import KINDS, Record
from dubio.core.settings import Settings

FORMAT_VERSION = 1
MAX_BYTES = 8 * 2**30
MAX_MANIFEST_BYTES = 512 * 2**20
_MANIFEST, _TENSORS = "manifest.json", "tensors.safetensors"


@dataclass
class _Attachments:
    """What goes with the JSON contents: the arrays, and the user's code, which no file holds."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    code: list[Any] = field(default_factory=list)
    keeps_lists: bool = False  # dubio's own records take their lists back as tuples, but a user's may not


def save(record: Record, path: str | PathLike[str]) -> None:
    contents = _encode(record, attached := _Attachments())
    blob = safetensors.torch.save(attached.tensors)
    manifest = {
        "format": FORMAT_VERSION,
        "dubio": __version__,
        "kind": record.kind,
        "checksum": _checksum(contents, blob),
        "contents": contents,
    }
    text = json.dumps(manifest, allow_nan=False)
    if len(text) > MAX_MANIFEST_BYTES or len(text) + len(blob) > MAX_BYTES:
        raise InputError(f"cannot save to {path}: it would be past the size that dubio opens; see docs/saved-files.md")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A bare ZipInfo has a fixed date, so that equal contents give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        archive.writestr(zipfile.ZipInfo(_TENSORS), blob)
    try:
        write_whole(Path(path), buffer.getvalue())
    except OSError as error:
        raise InputError(f"cannot save to {path}: {error.strerror}") from error


class Saveable(Record):
    def save(self, path: str | PathLike[str]) -> None:
        """Write one file at `path`, which `dubio.load` opens."""
        save(self, path)


def load(path: str | PathLike[str], code: Any) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
            if archive.getinfo(_MANIFEST).file_size > MAX_MANIFEST_BYTES:
                raise InputError(f"its manifest is larger than the limit of {MAX_MANIFEST_BYTES // 2**20} MiB")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] > FORMAT_VERSION:
                raise InputError(f"it has format {manifest['format']}, from a newer dubio; upgrade to open it")
            blob = archive.read(_TENSORS)
        if manifest["checksum"] != _checksum(manifest["contents"], blob):
            raise InputError("it was altered or damaged: its checksum does not match")
        if manifest["kind"] != manifest["contents"].get("kind", manifest["kind"]) or manifest["format"] < 1:
            raise InputError("it was altered or damaged: its manifest contradicts itself")
        return _decode(manifest["contents"], _Attachments(safetensors.torch.load(blob), list(_within(code))))
    except InputError as error:
        raise InputError(f"cannot open {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror or error}") from error
    except (MemoryError, Warning):
        raise
    except Exception as error:  # contents that were edited along with their checksum can fail in any way
        raise InputError(f"cannot open {path}: it is damaged or is not a dubio file ({error})") from error


def for_pickling(record: Record) -> tuple[Any, ...]:
    """A `__reduce__` value that carries what a file would, and so none of the closures that a fit may hold."""
    contents = _encode(record, attached := _Attachments())
    return _unpickled, (contents, attached.tensors, attached.code)


def _unpickled(contents: Any, tensors: dict[str, torch.Tensor], code: Any) -> Any:
    import_module("dubio.inference")  # which registers its kinds
    return _decode(contents, _Attachments(tensors, list(_within(code))))


def uses_own_class(value: Any) -> bool:
    """Whether a user's class is among these settings or those that they hold."""
    return any(":" in getattr(part, "kind", "") for part in _within(value))


def _within(code: Any) -> Iterator[Any]:
    """An agent that is passed in stands for its model too, and a model for its kernel."""
    if isinstance(code, list | tuple):
        yield from (part for item in code for part in _within(item))
    elif isinstance(code, Record | ModuleType | type):
        yield code
        yield from _within(list(vars(code).values())) if isinstance(code, Settings) else ()


def _checksum(contents: Any, blob: bytes) -> str:
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode())
    digest.update(blob)
    return digest.hexdigest()


def _encode(value: Any, attached: _Attachments) -> Any:
    tensors = attached.tensors
    if isinstance(value, Record):
        return _encode_record(value, attached)
    if isinstance(value, torch.Tensor | np.ndarray):
        key = str(len(tensors))
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        # Strides are kept, because a product with a transposed copy differs in its last digits.
        transposed = tensor.ndim == 2 and not tensor.is_contiguous() and tensor.T.is_contiguous()
        tensors[key] = (tensor.T if transposed else tensor).clone(memory_format=torch.contiguous_format)
        return {"tensor" if isinstance(value, torch.Tensor) else "array": key, "transposed": transposed}
    if isinstance(value, dict):
        return {"items": [[_encode(key, attached), _encode(item, attached)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, attached) for item in value]
        return {"list": items} if attached.keeps_lists and isinstance(value, list) else items
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"cannot save {value!r}: a {type(value).__name__} is neither a number, text nor an array")


def _encode_record(record: Record, attached: _Attachments) -> Any:
    own = ":" in record.kind
    if not (isinstance(record, Settings) and record._holds_own_code()):
        attached.code += [type(record)] * own
        attached = replace(attached, keeps_lists=own)
        try:
            return {"kind": record.kind, "state": {k: _encode(item, attached) for k, item in record._state().items()}}
        except InputError as error:
            if not (own and isinstance(record, Settings)):  # which the user can pass back in whole
                raise InputError(f"{error}, and {type(record).__name__} holds it") if own else error from None
    attached.code.append(record)
    return {"own_model": record.kind, "settings": _plain_settings(record)}


def _plain_settings(settings: Record) -> dict[str, str]:
    """Those that JSON can hold. They tell whether the instance that is passed back in is the one that was saved."""
    found = {}
    for name in getattr(settings, "__dataclass_fields__", ()):
        with suppress(TypeError, ValueError):
            found[name] = json.dumps(vars(settings).get(name), sort_keys=True)
    return found


def _own_settings(kind: str, saved: dict[str, str], code: list[Any]) -> Settings:
    def changed(given: Settings) -> list[str]:
        now = _plain_settings(given)
        return [f"{name}={text}" for name, text in saved.items() if now.get(name, text) != text]

    name = KINDS[kind].__name__ if kind in KINDS else kind.rpartition(":")[2]
    if not (
        found := [each for each in code if isinstance(each, Settings) and _same_name(getattr(each, "kind", ""), kind)]
    ):
        known = ", ".join(f"{key}={text}" for key, text in saved.items() if text != "null")[:200]
        raise InputError(
            f"its {name} holds your own code; build it as before and pass it in: dubio.load(path, code={name}(...))"
            + f". It had {known}" * bool(known)
        )
    if differences := changed(given := min(found, key=lambda each: len(changed(each)))):
        # A built-in model or agent is passed back in for its code alone.
        tell = warn if ":" in kind or given._is_used_whole else note
        tell(f"the {name} that was passed in is used, but the one that was saved had {', '.join(differences)}")
    return given


def _same_name(kind: str, other: str) -> bool:
    """A class keeps its name when its script is imported as a module, or moved."""
    return kind.rpartition(":")[2] == other.rpartition(":")[2] and (":" in kind) == (":" in other)


def _own_class(kind: str, code: list[Any]) -> type[Record]:
    """A user's class, from the packages of what was passed in. Nothing is imported."""
    given = [item if isinstance(item, ModuleType | type) else type(item) for item in code]
    modules = [item.__name__ if isinstance(item, ModuleType) else item.__module__ for item in given]
    packages = {module.partition(".")[0] for module in modules}
    named = [value for item in given if isinstance(item, ModuleType) for value in vars(item).values()]
    beside = [cls for cls in KINDS.values() if cls.__module__.partition(".")[0] in packages]
    found = [cls for cls in (*given, *named, *beside) if isinstance(cls, type) and issubclass(cls, Record)]
    if found := [cls for cls in found if _same_name(getattr(cls, "kind", ""), kind)]:
        return max(found, key=lambda cls: cls.kind == kind)
    raise InputError(f"it holds your own class {kind}; pass in that class or its module: dubio.load(path, code=...)")


def _decode(value: Any, attached: _Attachments) -> Any:
    tensors = attached.tensors
    match value:
        case {"own_model": kind}:
            return _own_settings(kind, value.get("settings", {}), attached.code)
        case {"kind": kind, "state": state}:
            if ":" not in kind and kind not in KINDS:
                raise InputError(f"it holds a {kind!r}, which this version of dubio does not know; upgrade to open it")
            cls = _own_class(kind, attached.code) if ":" in kind else KINDS[kind]
            return cls._restore({key: _decode(item, attached) for key, item in state.items()})
        case {"tensor": key, "transposed": transposed}:
            return tensors[key].clone().T if transposed else tensors[key].clone()
        case {"array": key, "transposed": transposed}:
            return (tensors[key].T if transposed else tensors[key]).numpy().copy(order="K")
        case {"items": items}:
            return dict(_decode(items, attached))
        case {"list": items}:
            return list(_decode(items, attached))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(_decode(item, attached) for item in value)
    return value
