"""TIFF image file directories (IFDs) with undecoded values, so that no text or field type changes in a copy."""

import mmap
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, SRATIONAL, DOUBLE, LONG8 = 1, 2, 3, 4, 5, 7, 10, 12, 16
_STRUCT_FORMATS = {
    **dict(enumerate(("B", "B", "H", "I", "II", "b", "B", "h", "i", "ii", "f", "d", "I"), 1)),
    **{16: "Q", 17: "q", 18: "Q", 129: "B"},  # BigTIFF's types, and UTF-8 of EXIF 3.0
}
_ITEM_SIZES = {field_type: struct.calcsize("<" + text) for field_type, text in _STRUCT_FORMATS.items()}
_BYTE_ORDERS: dict[bytes, Literal["<", ">"]] = {b"II": "<", b"MM": ">"}

Buffer = bytes | mmap.mmap


@dataclass(frozen=True)
class Field:
    """One entry of a directory: its TIFF type, its value in the file's byte order, and that value's file offset."""

    type: int
    value: bytes
    offset: int = 0

    @property
    def count(self) -> int:
        """Return the number of items in the value."""
        return len(self.value) // _ITEM_SIZES[self.type]


Directory = dict[int, Field]


@dataclass(frozen=True)
class IfdCodec:
    """Reads and writes the directories of a TIFF structure. `byte_order` is "<" or ">"."""

    byte_order: Literal["<", ">"] = "<"
    is_bigtiff: bool = False

    @classmethod
    def from_header(cls, data: Buffer) -> tuple["IfdCodec", int]:
        """Return the codec of the TIFF structure `data`, and the offset of its first directory."""
        byte_order = _BYTE_ORDERS[data[:2]]
        codec = cls(byte_order, struct.unpack_from(byte_order + "H", data, 2)[0] == 43)
        return codec, struct.unpack_from(codec._offset_format, data, codec._offset_size)[0]

    @property
    def pointer_type(self) -> int:
        """Return the field type of an offset."""
        return LONG8 if self.is_bigtiff else LONG

    def read_directory(self, data: Buffer, offset: int, invalid_tags: list[int]) -> tuple[Directory, int]:
        """Return the directory at `offset` in `data`, and the offset of the next one.

        The tags of entries that have an unknown type or lie outside `data` are appended to `invalid_tags`.
        """
        (entry_count,) = struct.unpack_from(self._count_format, data, offset)
        position = offset + struct.calcsize(self._count_format)
        entry = struct.Struct(self._entry_format)
        directory: Directory = {}
        for _ in range(entry_count):
            tag, field_type, count, value_offset = entry.unpack_from(data, position)
            position += entry.size
            size = count * _ITEM_SIZES.get(field_type, 0)
            if size <= self._offset_size:
                value_offset = position - self._offset_size
            if field_type in _STRUCT_FORMATS and value_offset + size <= len(data):
                directory.setdefault(tag, Field(field_type, data[value_offset : value_offset + size], value_offset))
            else:
                invalid_tags.append(tag)
        next_offset = data[position : position + self._offset_size].ljust(self._offset_size, b"\0")
        return directory, struct.unpack(self._offset_format, next_offset)[0]

    def encode_table(self, directory: Directory) -> bytes:
        """Return the entry table of `directory`, which points to each field's `offset` and to no next directory."""
        table = struct.pack(self._count_format, len(directory))
        for tag, field in directory.items():
            entry = struct.pack(self._entry_format, tag, field.type, field.count, field.offset)
            if self.is_inline(field):
                entry = entry[: -self._offset_size] + field.value.ljust(self._offset_size, b"\0")
            table += entry
        return table + bytes(self._offset_size)

    def encode_directory(self, directory: Directory, offset: int) -> bytes:
        """Return the entry table of `directory` followed by its values, for writing at the even offset `offset`."""
        values_offset = offset + len(self.encode_table(dict.fromkeys(directory, Field(BYTE, b""))))
        moved: Directory = {}
        values = b""
        for tag, field in sorted(directory.items()):
            moved[tag] = Field(field.type, field.value, values_offset + len(values))
            if not self.is_inline(field):
                values += field.value + bytes(len(field.value) % 2)
        return self.encode_table(moved) + values

    def is_inline(self, field: Field) -> bool:
        """Return whether the value of `field` is stored in its entry."""
        return len(field.value) <= self._offset_size

    def unpack_numbers(self, field: Field | None) -> list[float]:
        """Return the items of a numeric `field`; none if it is None. A rational with denominator 0 is 0."""
        if field is None:
            return []
        items = struct.iter_unpack(self.byte_order + _STRUCT_FORMATS[field.type], field.value)
        if field.type in (RATIONAL, SRATIONAL):
            return [numerator / denominator if denominator else 0 for numerator, denominator in items]
        return [item for (item,) in items]

    def pack_numbers(self, field_type: int, *numbers: float, offset: int = 0) -> Field:
        """Return a field of `field_type` with the items `numbers`, whose value belongs at `offset`."""
        items: list[tuple[float, ...]] = [(number,) for number in numbers]
        if field_type in (RATIONAL, SRATIONAL):
            items = [approximate_rational(number) for number in numbers]
        item_format = self.byte_order + _STRUCT_FORMATS[field_type]
        return Field(field_type, b"".join(struct.pack(item_format, *item) for item in items), offset)

    @property
    def _offset_size(self) -> int:
        return 8 if self.is_bigtiff else 4

    @property
    def _offset_format(self) -> str:
        return self.byte_order + ("Q" if self.is_bigtiff else "I")

    @property
    def _count_format(self) -> str:
        return self.byte_order + ("Q" if self.is_bigtiff else "H")

    @property
    def _entry_format(self) -> str:
        return self.byte_order + ("HHQQ" if self.is_bigtiff else "HHII")


def approximate_rational(number: float) -> tuple[int, int]:
    """Return the (numerator, denominator) closest to `number` whose terms both fit in 31 bits."""
    limit = 2**31 - 1
    fraction = Fraction(min(number, limit)).limit_denominator(max(1, int(limit / max(1, abs(number)))))
    return fraction.numerator, fraction.denominator
