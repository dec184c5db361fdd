"""What an ONNX file says of itself, read as its bytes pass by. The onnx package would load all the weights."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

# Of onnx.proto, the fields that we need or that lead to them: by number, each with its name and its type.
_Schema = dict[int, tuple[str, Any]]
_TENSOR: _Schema = {8: ("name", str), 13: ("external_data", {1: ("key", str), 2: ("value", str)})}
_SPARSE: _Schema = {1: ("tensor", _TENSOR), 2: ("tensor", _TENSOR)}
_TENSOR_TYPE: _Schema = {1: ("elem_type", int), 2: ("shape", {1: ("dim", {1: ("dim_value", int)})})}
_VALUE: _Schema = {1: ("name", str), 2: ("type", {1: ("tensor_type", _TENSOR_TYPE)})}
_GRAPH: _Schema = {5: ("initializer", _TENSOR), 11: ("input", _VALUE), 12: ("output", _VALUE), 15: ("sparse", _SPARSE)}
_HELD = {5: _TENSOR, 6: _GRAPH, 10: _TENSOR, 11: _GRAPH, 22: _SPARSE, 23: _SPARSE}
_NODE: _Schema = {5: ("attribute", {number: ("held", kind) for number, kind in _HELD.items()})}
_GRAPH[1] = ("node", _NODE)
_MODEL: _Schema = {7: ("graph", _GRAPH), 8: ("opset_import", {}), 25: ("function", {7: ("node", _NODE)})}

_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "str", 9: "bool"}
_DTYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_FIRST_BYTE = 8  # Of ir_version.
_MAX_TEXT = 1 << 16

_Message = dict[str, list[Any]]


class Tensor(NamedTuple):
    name: str
    dtype: str  # NumPy's name.
    shape: list[int]  # -1 for a size that varies.


class OnnxModel(NamedTuple):
    inputs: list[Tensor] | None  # None unless all are tensors of a known type and rank.
    outputs: list[Tensor] | None
    external_files: list[str]  # With weights, by their paths from the model's folder.


class OnnxReader:
    def __init__(self, size: int) -> None:
        self._chunk, self._at, self._position = b"", 0, 0
        self._parser = self._message(_MODEL, size)
        self._parsed: _Message | None = None
        self._is_broken = self._is_other_format = False

    def feed(self, chunk: bytes) -> None:
        if not chunk or self._is_broken or self._parsed is not None:
            return
        self._is_other_format |= not self._position and chunk[0] != _FIRST_BYTE
        self._chunk, self._at = chunk, 0
        try:
            next(self._parser)
        except StopIteration as end:
            self._parsed = end.value
        except (ValueError, RecursionError):
            self._is_broken = True

    def model(self) -> OnnxModel | None:
        """None for a file of another format. Raises ValueError for one that begins as ONNX and is not whole."""
        if not self._parsed or not {"graph", "opset_import"} <= self._parsed.keys():
            if self._is_other_format:
                return None
            raise ValueError("it is cut off or damaged")
        graph = self._parsed["graph"][-1]
        weights = {name for each in graph.get("initializer", ()) for name in each.get("name", ())}
        inputs = [each for each in graph.get("input", ()) if _last(each, "name") not in weights]
        return OnnxModel(_tensors(inputs), _tensors(graph.get("output", [])), sorted(set(_locations(self._parsed))))

    def _message(self, schema: _Schema, end: int) -> Generator[None, None, _Message]:
        """Like the two below, it yields when it needs the next chunk."""
        found: _Message = {}
        while self._position < end:
            number, wire_type = divmod((yield from self._varint()), 8)
            name, kind = schema.get(number, ("", None))
            value: Any = None
            if wire_type == _VARINT:
                number = yield from self._varint()
                value = number if kind is int else None
            elif wire_type == _SIZED:
                size = yield from self._varint()
                if self._position + size > end or (kind is str and size > _MAX_TEXT):
                    raise ValueError
                if isinstance(kind, dict):
                    value = yield from self._message(kind, self._position + size)
                else:
                    taken = yield from self._take(size, keep=kind is str)
                    value = taken.decode() if kind is str else None
            elif wire_type in _FIXED_BYTES:
                yield from self._take(_FIXED_BYTES[wire_type], keep=False)
            else:
                raise ValueError
            if value or (value is not None and name not in ("node", "attribute")):  # Most of those hold nothing.
                found.setdefault(name, []).append(value)
        if self._position > end:
            raise ValueError
        return found

    def _varint(self) -> Generator[None, None, int]:
        value = 0
        for shift in range(0, 70, 7):
            if self._at == len(self._chunk):
                yield
            byte = self._chunk[self._at]
            self._at, self._position, value = self._at + 1, self._position + 1, value | (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError

    def _take(self, size: int, *, keep: bool) -> Generator[None, None, bytes]:
        taken = b""
        while size:
            if self._at == len(self._chunk):
                yield
            step = min(size, len(self._chunk) - self._at)
            taken += self._chunk[self._at : self._at + step] if keep else b""
            self._at, self._position, size = self._at + step, self._position + step, size - step
        return taken


def _last(message: _Message | None, name: str) -> Any:
    return message[name][-1] if message and name in message else None


def _tensors(values: list[_Message]) -> list[Tensor] | None:
    tensors = []
    for value in values:
        kind = _last(_last(value, "type"), "tensor_type")
        dtype, shape = _DTYPES.get(_last(kind, "elem_type")), _last(kind, "shape")
        if not dtype or shape is None:
            return None
        sizes = [_last(each, "dim_value") or -1 for each in shape.get("dim", ())]
        tensors.append(Tensor(_last(value, "name") or "", dtype, [size if size < 2**63 else -1 for size in sizes]))
    return tensors or None


def _locations(message: _Message) -> Iterator[str]:
    if _last(message, "key") == "location":
        yield _last(message, "value") or ""
    for values in message.values():
        for value in values:
            if isinstance(value, dict):
                yield from _locations(value)
