"""The items of a HEIF container (ISO/IEC 23008-12). The AVIF codec library exposes pixels but no metadata."""

import io
import struct
from dataclasses import dataclass, field

from circlet.io.image.boxes import Box, encode_boxes, parse_boxes

_VERSION_0 = bytes(4)  # the version and flags of a full box


@dataclass
class Item:
    """An image or a metadata block.

    Attributes
    ----------
    kind
        The item type, such as ``b"av01"`` or ``b"Exif"``.
    label
        The zero-terminated name, followed by the content type of a ``mime`` item.
    properties
        Each property box, and whether it is essential.
    references
        Each reference type, and the identifiers of the items that it points to.
    """

    kind: bytes
    label: bytes
    data: bytes = b""
    properties: list[tuple[Box, bool]] = field(default_factory=list)
    references: list[tuple[bytes, list[int]]] = field(default_factory=list)

    def get_properties(self, kind: bytes) -> list[bytes]:
        """Return the bodies of the properties of type `kind`."""
        return [body for (own_kind, body), _ in self.properties if own_kind == kind]


@dataclass
class Container:
    """The body of the ``ftyp`` box, the items by identifier, and the identifier of the primary image."""

    brands: bytes
    items: dict[int, Item]
    primary_id: int


class _Reader(io.BytesIO):
    """Reads the big-endian integers of a full box."""

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.version = self.read_integer(1)
        self.flags = self.read_integer(3)

    def read_integer(self, size: int) -> int:
        data = self.read(size)
        if len(data) < size:
            raise EOFError("a box is incomplete")
        return int.from_bytes(data)


def parse_container(data: bytes) -> Container:
    """Return the items of the HEIF file `data`."""
    boxes = dict(parse_boxes(data))
    meta = dict(parse_boxes(boxes[b"meta"][4:]))
    items = {}
    for _, body in parse_boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :]):
        reader = _Reader(body)
        identifier = reader.read_integer(4 if reader.version > 2 else 2)
        reader.read_integer(2)  # protection index
        items[identifier] = Item(reader.read(4), reader.read())
    _read_locations(_Reader(meta[b"iloc"]), items, sources=(data, meta.get(b"idat", b"")))
    property_boxes = parse_boxes(meta[b"iprp"])
    properties = parse_boxes(dict(property_boxes)[b"ipco"])
    for kind, body in property_boxes:
        if kind == b"ipma":
            _read_associations(_Reader(body), items, properties)
    references = meta.get(b"iref", _VERSION_0)
    for kind, body in parse_boxes(references[4:]):
        id_format = "I" if references[0] else "H"
        source, count = struct.unpack_from(f">{id_format}H", body)
        targets = struct.unpack_from(f">{count}{id_format}", body, struct.calcsize(f">{id_format}H"))
        items[source].references.append((kind, list(targets)))
    return Container(boxes[b"ftyp"], items, int.from_bytes(meta[b"pitm"][4:]))


def encode_container(container: Container) -> bytes:
    """Return the HEIF file of `container`."""
    data_offset = len(_encode_header(container, 0)) + 8
    payload = b"".join(item.data for item in container.items.values())
    return _encode_header(container, data_offset) + encode_boxes([(b"mdat", payload)])


def _read_locations(reader: _Reader, items: dict[int, Item], sources: tuple[bytes, bytes]) -> None:
    """Set the data of `items` from an ``iloc`` box. `sources` is indexed by the construction method."""
    offset_size, length_size = divmod(reader.read_integer(1), 16)
    base_size, index_size = divmod(reader.read_integer(1), 16)
    id_size = 4 if reader.version == 2 else 2
    for _ in range(reader.read_integer(id_size)):
        item = items[reader.read_integer(id_size)]
        source = sources[reader.read_integer(2) & 15 if reader.version else 0]
        reader.read_integer(2)  # data reference index
        base = reader.read_integer(base_size)
        for _ in range(reader.read_integer(2)):
            reader.read_integer(index_size if reader.version else 0)
            start = base + reader.read_integer(offset_size)
            item.data += source[start : start + reader.read_integer(length_size)]
            if len(item.data) > len(source):
                raise ValueError("the extents of an item overlap")


def _read_associations(reader: _Reader, items: dict[int, Item], properties: list[Box]) -> None:
    """Set the properties of `items` from an ``ipma`` box."""
    index_size = 2 if reader.flags & 1 else 1
    for _ in range(reader.read_integer(4)):
        item = items[reader.read_integer(4 if reader.version else 2)]
        for _ in range(reader.read_integer(1)):
            is_essential, index = divmod(reader.read_integer(index_size), 1 << (8 * index_size - 1))
            if index:
                item.properties.append((properties[index - 1], bool(is_essential)))


def _encode_header(container: Container, data_offset: int) -> bytes:
    """Return the ``ftyp`` and ``meta`` boxes, for item data that starts at `data_offset`."""
    item_count = len(container.items)
    locations = _VERSION_0 + b"\x44\0" + item_count.to_bytes(2)
    associations = _VERSION_0 + sum(bool(item.properties) for item in container.items.values()).to_bytes(4)
    entries = []
    references = []
    properties: list[Box] = []
    for identifier, item in container.items.items():
        locations += struct.pack(">HHHII", identifier, 0, 1, data_offset, len(item.data))
        data_offset += len(item.data)
        entries.append((b"infe", struct.pack(">B3xHH4s", 2, identifier, 0, item.kind) + item.label))
        for kind, targets in item.references:
            references.append((kind, struct.pack(f">HH{len(targets)}H", identifier, len(targets), *targets)))
        if item.properties:
            associations += struct.pack(">HB", identifier, len(item.properties))
        for box, is_essential in item.properties:
            properties.append(box)
            associations += bytes([is_essential << 7 | len(properties)])
    meta = [
        (b"hdlr", bytes(8) + b"pict" + bytes(13)),
        (b"pitm", _VERSION_0 + container.primary_id.to_bytes(2)),
        (b"iloc", locations),
        (b"iinf", _VERSION_0 + item_count.to_bytes(2) + encode_boxes(entries)),
        *([(b"iref", _VERSION_0 + encode_boxes(references))] if references else []),
        (b"iprp", encode_boxes([(b"ipco", encode_boxes(properties)), (b"ipma", associations)])),
    ]
    return encode_boxes([(b"ftyp", container.brands), (b"meta", _VERSION_0 + encode_boxes(meta))])
