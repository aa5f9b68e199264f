"""Removing embedded previews, which would show the original pixels, from XMP, text and binary metadata."""

import re
import struct

# Minolta and Sony overwrite the first byte of a JPEG preview. Requiring a scan header avoids chance matches in the
# encrypted parts of a MakerNote. A preview that continues beyond its field has no end marker.
_BINARY_IMAGE = re.compile(
    rb".\xd8\xff[\xc0-\xc4\xdb\xdd\xe0-\xef\xfe].*?\xff\xda\0[\x08\x0c\x0e](?:.*\xff\xd9|.*)|\x89PNG\r\n\x1a\n.*IEND",
    re.DOTALL,
)
# Base64 of the JPEG, PNG, GIF, TIFF, WebP and BMP signatures, or the hexadecimal JPEG signature.
_ENCODED_IMAGE = re.compile(
    rb"(?<![A-Za-z0-9+/])(?:\\?/9j\\?/|iVBORw0KGgo|R0lGOD|SUkqA|TU0AK|UklGR|Qk[0-3].{5}AAAA|(?i:ffd8ff[de]))"
    rb"(?:[A-Za-z0-9+/=\r\n]|&#x?[0-9A-Fa-f]+;|\\[/n]){64,}+"
)
# Previews, and the descriptions of images that are stored after the main one.
_XMP_PROPERTY = (
    rb"\w+:Thumbnails|x[am]p:PageInfo|x[am]pGImg:image|xmpNote:HasExtendedXMP|G?Container:Directory"
    rb"|(?:GImage|GDepth|GAudio|hdrgm|HDRGainMap):\w+|G?Camera:(?:MotionPhoto|MicroVideo)\w*"
)
_XMP_PREVIEW = re.compile(
    rb"<(%s)(?=[\s/>])(?:[^>]*/>|.*?</\1\s*>)|\s(?:%s)\s*=\s*(?:\"[^\"]*\"|'[^']*')" % (_XMP_PROPERTY, _XMP_PROPERTY),
    re.DOTALL,
)
_PHOTOSHOP_THUMBNAILS = (0x0409, 0x040C)
_PHOTOSHOP_COPIES = (0x0422, 0x0423, 0x0424)  # of EXIF and XMP


def erase_binary_images(data: bytes) -> bytes:
    """Return `data` with embedded JPEG and PNG files overwritten by zeros, so that all offsets stay valid."""
    return _BINARY_IMAGE.sub(lambda match: bytes(len(match[0])), data)


def remove_encoded_images(text: bytes) -> bytes:
    """Return `text` without the image files that it contains in Base64 or hexadecimal."""
    return _ENCODED_IMAGE.sub(b"", text)


def sanitize_xmp(xmp: bytes | None, dropped: list[str]) -> bytes | None:
    """Return the XMP packet without previews and otherwise unchanged. Append what was removed to `dropped`."""
    if not xmp:
        return None
    sanitized = remove_encoded_images(_XMP_PREVIEW.sub(b"", xmp))
    if sanitized != xmp:
        dropped.append("XMP thumbnails and auxiliary images")
    return sanitized


def sanitize_photoshop_resources(data: bytes, dropped: list[str]) -> bytes:
    """Return a sequence of Photoshop image resources, which hold IPTC, without previews."""
    retained = b""
    position = 0
    while data.startswith(b"8BIM", position) and position + 12 <= len(data):
        identifier, name_length = struct.unpack_from(">HB", data, position + 4)
        size_offset = position + 6 + (name_length + 2) // 2 * 2
        size = int.from_bytes(data[size_offset : size_offset + 4])
        resource = data[position : size_offset + 4 + size + size % 2]
        position += len(resource)
        if identifier in _PHOTOSHOP_THUMBNAILS:
            dropped.append("Photoshop thumbnail")
        elif identifier in _PHOTOSHOP_COPIES:
            dropped.append("Photoshop's copy of EXIF or XMP")
        else:
            retained += sanitize_binary(resource, "IPTC", dropped)
    if data[position:].strip(b"\0"):
        dropped.append("invalid Photoshop resources")
    return retained


def sanitize_binary(data: bytes, name: str, dropped: list[str]) -> bytes:
    """Return `erase_binary_images` of `data`. If that differs, append the preview in the field `name` to `dropped`."""
    sanitized = erase_binary_images(data)
    if sanitized != data:
        dropped.append(f"preview in {name}")
    return sanitized


def sanitize_text(text: bytes, name: str, dropped: list[str]) -> bytes:
    """Return `text` without images. If it had one, append the preview in the field `name` to `dropped`."""
    sanitized = remove_encoded_images(sanitize_binary(text, name, dropped))
    if len(sanitized) != len(text):
        dropped.append(f"preview in {name}")
    return sanitized
