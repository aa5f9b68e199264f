"""EXIF, copied byte for byte and patched in place, because MakerNotes contain absolute offsets."""

import struct
from dataclasses import dataclass, replace

from circlet.io.image import ifd
from circlet.io.image.ifd import Buffer, Directory, Field, IfdCodec
from circlet.io.image.previews import remove_encoded_images, sanitize_binary, sanitize_photoshop_resources

EXIF_HEADER = b"Exif\0\0"
IFD0, EXIF_IFD, GPS_IFD, INTEROPERABILITY_IFD = 0, 34665, 34853, 40965  # the tags that point to each directory
DESCRIPTION, ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 270, 274, 282, 283, 296
PHOTOSHOP_RESOURCES, MAKER_NOTE = 34377, 37500

_CHILDREN = {IFD0: (EXIF_IFD, GPS_IFD), EXIF_IFD: (INTEROPERABILITY_IFD,), GPS_IFD: (), INTEROPERABILITY_IFD: ()}
_WIDTH_TAGS = ((IFD0, 256), (EXIF_IFD, 40962))
_HEIGHT_TAGS = ((IFD0, 257), (EXIF_IFD, 40963))
_RESOLUTION_TAGS = ((IFD0, X_RESOLUTION, Y_RESOLUTION), (EXIF_IFD, 41486, 41487))  # the second is the focal plane's
# Offsets and sizes of strips, tiles, SubIFDs and JPEG data; Photoshop's layers; GDI+ thumbnails; DNG's private data.
_IMAGE_DATA_TAGS = {273, 279, 324, 325, 330, 513, 514, 37724, 0x501B, 50740, 50828}
_RELOCATABLE_MAKER_NOTES = (b"Nikon\0\x02", b"FUJIFILM", b"OLYMPUS\0", b"OM SYSTEM", b"Apple iOS", b"PENTAX \0")
_MAX_TRANSPARENT_SIZE = 256  # bytes; a longer binary field could be an uncompressed preview
_USER_COMMENT = 37510
_WINDOWS_TEXT_TAGS = range(0x9C9B, 0x9CA0)


@dataclass(frozen=True)
class Exif:
    """The directories of an EXIF block, by the tag that points to each.

    With `table_offsets`, every table and value is written at its original offset. Without, they are packed.
    """

    codec: IfdCodec
    directories: dict[int, Directory]
    table_offsets: dict[int, int] | None = None

    def get_number(self, tag: int, default: float) -> float:
        """Return the first item of the field `tag` of IFD0, or `default`."""
        return next(iter(self.codec.unpack_numbers(self.directories[IFD0].get(tag))), default)

    def get_dpi(self) -> tuple[float, float] | None:
        """Return the (x, y) resolution in pixels per inch, or None."""
        return read_dpi(self.codec, self.directories[IFD0])

    def reset_orientation(self, is_transposed: bool) -> "Exif":
        """Return the EXIF of the upright image. If `is_transposed`, its x and y resolutions are exchanged."""
        directories = self._copy_directories()
        if ORIENTATION in directories[IFD0]:
            directories[IFD0][ORIENTATION] = self.codec.pack_numbers(ifd.SHORT, 1)
        for key, x_tag, y_tag in _RESOLUTION_TAGS if is_transposed else ():
            directory = directories.get(key, {})
            if x_tag in directory and y_tag in directory:
                directory[x_tag], directory[y_tag] = directory[y_tag], directory[x_tag]
        return replace(self, directories=directories)

    def resize(self, height: int, width: int, scale_factor: float) -> "Exif":
        """Return the EXIF with these pixel dimensions, and with its resolutions multiplied by `scale_factor`."""
        directories = self._copy_directories()
        for tags, length in ((_WIDTH_TAGS, width), (_HEIGHT_TAGS, height)):
            for key, tag in tags:
                if field := directories.get(key, {}).get(tag):
                    field_type = ifd.SHORT if field.type == ifd.SHORT and length < 2**16 else ifd.LONG
                    directories[key][tag] = self.codec.pack_numbers(field_type, length)
        for key, *resolution_tags in _RESOLUTION_TAGS if scale_factor != 1 else ():
            for tag in resolution_tags:
                field = directories.get(key, {}).get(tag)
                if field and field.type == ifd.RATIONAL:
                    numbers = [number * scale_factor for number in self.codec.unpack_numbers(field)]
                    directories[key][tag] = self.codec.pack_numbers(ifd.RATIONAL, *numbers, offset=field.offset)
        return replace(self, directories=directories)

    def redact(self, dropped: list[str]) -> "Exif":
        """Return the EXIF without the MakerNote and other long binary fields, and append their names to `dropped`."""
        directories = self._copy_directories()
        for directory in directories.values():
            for tag, field in list(directory.items()):
                is_text = field.type not in (ifd.BYTE, ifd.UNDEFINED) or tag in (_USER_COMMENT, *_WINDOWS_TEXT_TAGS)
                if tag == MAKER_NOTE or (not is_text and len(field.value) > _MAX_TRANSPARENT_SIZE):
                    dropped.append(_format_tag(tag))
                    del directory[tag]
        return replace(self, directories=directories)

    def relocate(self, dropped: list[str]) -> "Exif":
        """Return the EXIF for writing at other offsets. A MakerNote that depends on its offset goes to `dropped`."""
        directories = self._copy_directories()
        maker_note = directories.get(EXIF_IFD, {}).get(MAKER_NOTE)
        if maker_note and not maker_note.value.startswith(_RELOCATABLE_MAKER_NOTES):
            dropped.append("MakerNote")
            del directories[EXIF_IFD][MAKER_NOTE]
        return Exif(self.codec, directories)

    def encode_block(self) -> bytes:
        """Return the TIFF structure, without `EXIF_HEADER`. Bytes that no retained field uses are zero."""
        codec = IfdCodec(self.codec.byte_order)
        signature = b"II*\0" if codec.byte_order == "<" else b"MM\0*"
        if self.table_offsets is None:
            return signature + codec.pack_numbers(ifd.LONG, 8).value + self.encode_tree(codec, IFD0, 8)
        parts = [
            (field.offset, field.value)
            for directory in self.directories.values()
            for field in directory.values()
            if not codec.is_inline(field)
        ]
        parts += [(self.table_offsets[key], codec.encode_table(table)) for key, table in self.directories.items()]
        parts.append((0, signature + codec.pack_numbers(ifd.LONG, self.table_offsets[IFD0]).value))
        size = max(offset + len(part) for offset, part in parts)
        block = bytearray(size + size % 2)
        for offset, part in parts:
            block[offset : offset + len(part)] = part
        return bytes(block)

    def encode_tree(self, codec: IfdCodec, key: int, offset: int) -> bytes:
        """Return the directory `key` and its descendants, packed by `codec` for writing at the even `offset`."""
        children = [child for child in _CHILDREN[key] if child in self.directories]
        directory = self.directories[key] | dict.fromkeys(children, codec.pack_numbers(codec.pointer_type, 0))
        end = offset + len(codec.encode_directory(directory, offset))
        descendants = b""
        for child in children:
            directory[child] = codec.pack_numbers(codec.pointer_type, end + len(descendants))
            descendants += self.encode_tree(codec, child, end + len(descendants))
        return codec.encode_directory(directory, offset) + descendants

    def _copy_directories(self) -> dict[int, Directory]:
        return {key: dict(directory) for key, directory in self.directories.items()}


def parse_exif(data: bytes | None, dropped: list[str]) -> Exif | None:
    """Parse an EXIF block, with or without `EXIF_HEADER`. Append its previews and invalid parts to `dropped`."""
    if not data:
        return None
    block = bytes(data).removeprefix(EXIF_HEADER)
    invalid_tags: list[int] = []
    try:
        codec, offset = IfdCodec.from_header(block)
        first_directory, thumbnail_offset = codec.read_directory(block, offset, invalid_tags)
    except (KeyError, struct.error):
        dropped.append("invalid EXIF")
        return None
    dropped += [f"invalid {_format_tag(tag)}" for tag in invalid_tags]
    if thumbnail_offset:
        dropped.append("EXIF thumbnail")
    exif = read_exif_tree(block, codec, first_directory, dropped)
    return exif.relocate(dropped) if codec.is_bigtiff else replace(exif, table_offsets={IFD0: offset} | _locate(exif))


def read_exif_tree(data: Buffer, codec: IfdCodec, first_directory: Directory, dropped: list[str]) -> Exif:
    """Read the directories that `first_directory` points to in the TIFF structure `data`, without previews."""
    directories = {IFD0: _sanitize_directory(first_directory, dropped)}
    for key, children in _CHILDREN.items():
        for child in children:
            if child not in directories.get(key, {}):
                continue
            invalid_tags: list[int] = []
            try:
                offset = int(codec.unpack_numbers(directories[key][child])[0])
                if offset < 8:
                    raise IndexError(offset)
                directories[child] = _sanitize_directory(codec.read_directory(data, offset, invalid_tags)[0], dropped)
            except (IndexError, OverflowError, struct.error):
                invalid_tags.append(child)
                del directories[key][child]
            dropped += [f"invalid {_format_tag(tag)}" for tag in invalid_tags]
    return Exif(codec, directories)


def read_dpi(codec: IfdCodec, directory: Directory) -> tuple[float, float] | None:
    """Return the (x, y) resolution of `directory` in pixels per inch, or None if it has none or no unit."""
    resolution = [number for tag in (X_RESOLUTION, Y_RESOLUTION) for number in codec.unpack_numbers(directory.get(tag))]
    unit = next(iter(codec.unpack_numbers(directory.get(RESOLUTION_UNIT))), 2)
    factor = {2: 1, 3: 2.54}.get(int(unit))
    if len(resolution) != 2 or min(resolution) <= 0 or factor is None:
        return None
    return resolution[0] * factor, resolution[1] * factor


def _locate(exif: Exif) -> dict[int, int]:
    """Return the offset of each directory below IFD0."""
    return {
        child: int(exif.codec.unpack_numbers(exif.directories[key][child])[0])
        for key, children in _CHILDREN.items()
        for child in children
        if child in exif.directories
    }


def _sanitize_directory(directory: Directory, dropped: list[str]) -> Directory:
    """Return `directory` without previews. No value grows, so each still fits at its offset."""
    sanitized = {}
    for tag, field in directory.items():
        if tag in _IMAGE_DATA_TAGS:
            dropped.append("EXIF thumbnail")
            continue
        value = sanitize_binary(field.value, _format_tag(tag), dropped)
        if tag == PHOTOSHOP_RESOURCES:
            value = sanitize_photoshop_resources(value, dropped)
        elif tag != MAKER_NOTE and (text := remove_encoded_images(value)) != value:
            dropped.append(f"preview in {_format_tag(tag)}")
            value = text
        sanitized[tag] = Field(field.type, value.ljust(len(field.value), b"\0"), field.offset)
    return sanitized


def _format_tag(tag: int) -> str:
    return "MakerNote" if tag == MAKER_NOTE else f"EXIF tag {tag}"
