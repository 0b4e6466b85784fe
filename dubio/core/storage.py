"""The saved-file format: a zip archive of a JSON manifest and safetensors. See docs/saved-files.md."""

import hashlib
import io
import json
import math
import zipfile
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

import dubio
from dubio.core.errors import InputError
from dubio.core.files import write_whole
from dubio.core.records import KINDS, Record
from dubio.core.settings import Settings

FORMAT_VERSION = 1
MAX_BYTES = 8 * 2**30
MAX_MANIFEST_BYTES = 512 * 2**20
_MANIFEST, _TENSORS = "manifest.json", "tensors.safetensors"


def save(record: Record, path: str | PathLike[str]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    contents = _encode(record, tensors)
    blob = safetensors.torch.save(tensors)
    manifest = {
        "format": FORMAT_VERSION,
        "dubio": dubio.__version__,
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


def load(path: str | PathLike[str], model: Settings | None) -> Any:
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
        if manifest["kind"] != manifest["contents"]["kind"] or manifest["format"] < 1:
            raise InputError("it was altered or damaged: its manifest contradicts itself")
        return _decode(manifest["contents"], safetensors.torch.load(blob), model)
    except InputError as error:
        raise InputError(f"cannot open {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror or error}") from error
    except MemoryError:
        raise
    except Exception as error:  # contents that were edited along with their checksum can fail in any way
        raise InputError(f"cannot open {path}: it is damaged or is not a dubio file ({error})") from error


def for_pickling(record: Record, model: Settings) -> tuple[Any, ...]:
    """A `__reduce__` value that carries what a file would, and so none of the closures that a fit may hold."""
    tensors: dict[str, torch.Tensor] = {}
    return _unpickled, (_encode(record, tensors), tensors, model if model._holds_own_code() else None)


def _unpickled(contents: Any, tensors: dict[str, torch.Tensor], model: Settings | None) -> Any:
    import_module("dubio.inference")  # which registers its kinds
    return _decode(contents, tensors, model)


def _checksum(contents: Any, blob: bytes) -> str:
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode())
    digest.update(blob)
    return digest.hexdigest()


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, Settings) and value._holds_own_code():
        return {"own_model": value.kind}
    if isinstance(value, Record):
        return {"kind": value.kind, "state": {key: _encode(item, tensors) for key, item in value._state().items()}}
    if isinstance(value, torch.Tensor | np.ndarray):
        key = str(len(tensors))
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        # Strides are kept, because a product with a transposed copy differs in its last digits.
        transposed = tensor.ndim == 2 and not tensor.is_contiguous() and tensor.T.is_contiguous()
        tensors[key] = (tensor.T if transposed else tensor).clone(memory_format=torch.contiguous_format)
        return {"tensor" if isinstance(value, torch.Tensor) else "array": key, "transposed": transposed}
    if isinstance(value, dict):
        return {"items": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"cannot save {value!r}: a {type(value).__name__} is neither a number, text nor an array")


def _decode(value: Any, tensors: dict[str, torch.Tensor], model: Settings | None) -> Any:
    match value:
        case {"own_model": kind}:
            # An agent that is passed in stands for its model too.
            for given in (model, *(model._state().values() if isinstance(model, Settings) else ())):
                if isinstance(given, Settings) and given.kind == kind:
                    return given
            raise InputError(f"its {kind} holds your own code; pass it in: dubio.load(path, model=...)")
        case {"kind": kind, "state": state}:
            if kind not in KINDS:
                raise InputError(f"it holds a {kind!r}, which this version of dubio does not know; upgrade to open it")
            return KINDS[kind]._restore({key: _decode(item, tensors, model) for key, item in state.items()})
        case {"tensor": key, "transposed": transposed}:
            return tensors[key].clone().T if transposed else tensors[key].clone()
        case {"array": key, "transposed": transposed}:
            return (tensors[key].T if transposed else tensors[key]).numpy().copy(order="K")
        case {"items": items}:
            return dict(_decode(items, tensors, model))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(_decode(item, tensors, model) for item in value)
    return value
