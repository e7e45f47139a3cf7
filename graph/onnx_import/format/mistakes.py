"""Says what a file is that was taken for an ONNX model, and what to do about it."""

from __future__ import annotations

import re

_UNPACK = "unpack it first"
_EXPORT = "export the model to ONNX first"
# By the pattern of its first bytes.
_KINDS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`, or download the file",
    rb"\x1f\x8b": f"compressed with gzip; {_UNPACK}",
    rb"BZh\d": f"compressed with bzip2; {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
    rb".{257}ustar": f"a tar archive; {_UNPACK}",
    rb"PK\x03\x04": f"a zip archive; {_UNPACK}, or if it is PyTorch's checkpoint, {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format; load the .onnx file that it was made from",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb"GGUF": f"a GGUF model; {_EXPORT}",
    rb'.{4}\0{4}\{"': f"weights in safetensors; {_EXPORT}",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page; download the file itself",
    rb"[^\0-\x08\x0e-\x1f]+\Z": "text; if it is a model, convert it with onnx.load and onnx.save",
}
_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
# The version of the format comes first. Each other field of a model has a length, or is a number.
_FIELD = re.compile(rb"(%s)(%s)" % (_VARINT, _VARINT))
_FIELD_START = re.compile(rb"(%s)?[\x80-\xff]{0,9}" % _VARINT)
_HAS_LENGTH = 2
# The number of its field.
_GRAPH = 7


def mistake_in(contents: memoryview) -> str | None:
    head = bytes(contents[:512])
    for pattern, kind in _KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            return f"it is {kind}"
    if head.startswith(b"\x08") and (needed := _promised_size(contents)) > len(contents):
        return f"it is cut short, at {len(contents):,} of at least {needed:,} bytes; fetch it again"
    return None


def _promised_size(contents: memoryview) -> int:
    """Where the fields that have begun end. A model that still lacks its graph needs more."""
    position, has_graph = 0, False
    while field := _FIELD.match(contents, position):
        tag, number = (sum((b & 127) << 7 * n for n, b in enumerate(x)) for x in field.groups())
        position = field.end() + (number if tag & 7 == _HAS_LENGTH else 0)
        has_graph |= tag >> 3 == _GRAPH
        if position >= len(contents):
            return position + (position == len(contents) and not has_graph)
    return len(contents) + 1 if _FIELD_START.fullmatch(contents, position) else position
