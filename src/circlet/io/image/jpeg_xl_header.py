"""The image header of a JPEG XL codestream (ISO/IEC 18181-1), which the codec library neither reports nor sets."""

from dataclasses import dataclass

from circlet.io.signal_file import ANIMATION_MESSAGE, FileFormatError

# The four (offset, bit count) alternatives of each variable-length integer.
_Distribution = tuple[tuple[int, int], ...]
_LENGTH = ((1, 9), (1, 13), (1, 18), (1, 30))
_PREVIEW_LENGTHS = (((1, 6), (65, 8), (321, 10), (1345, 12)), ((16, 0), (32, 0), (1, 5), (33, 9)))
_BIT_DEPTHS = (((8, 0), (10, 0), (12, 0), (1, 6)), ((32, 0), (16, 0), (24, 0), (1, 6)))  # integer, float
_EXTRA_CHANNEL_COUNT = ((0, 0), (1, 0), (2, 4), (1, 12))
_DIMENSION_SHIFT = ((0, 0), (3, 0), (4, 0), (1, 3))
_NAME_LENGTH = ((0, 0), (0, 4), (16, 5), (48, 10))
_ENUM = ((0, 0), (1, 0), (2, 4), (18, 6))
_CHROMATICITY = ((0, 19), (1 << 19, 19), (1 << 20, 20), (1 << 21, 21))

_ASPECT_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_ALPHA_CHANNEL = 0
_RGB, _GRAY, _XYB = 0, 1, 2  # color spaces
_D65, _CUSTOM, _DCI = 1, 2, 11  # white points; 2 is also custom primaries
_RELATIVE_INTENT = 1
_CICP_PRIMARIES = {(_D65, 1): 1, (_D65, 9): 9, (_DCI, 11): 11, (_D65, 11): 12}  # by (white point, primaries)
_CICP_TRANSFERS = (1, 8, 13, 16, 17, 18)
_MAX_HEADER_SIZE = 4096


@dataclass
class ImageHeader:
    """The fields of the header. Bit strings are in stream order.

    Attributes
    ----------
    cicp
        The H.273 primaries and transfer function, or None if the color encoding has no such codes.
    color_bits
        The serialized color encoding, which starts at the bit `color_offset`.
    """

    height: int
    width: int
    orientation: int = 1
    bit_depth: int = 8
    has_preview: bool = False
    has_alpha: bool = False
    is_premultiplied: bool = False
    is_xyb: bool = True
    is_gray: bool = False
    has_icc_profile: bool = False
    has_tone_mapping: bool = False
    cicp: tuple[int, int] | None = (1, 13)
    color_bits: str = "1"
    color_offset: int = 0


class _BitReader:
    """Reads bits, least significant first."""

    def __init__(self, data: bytes) -> None:
        self.bits = _unpack_bits(data[:_MAX_HEADER_SIZE])
        self.position = 0

    def read_bits(self, count: int) -> int:
        self.position += count
        if self.position > len(self.bits):
            raise EOFError("the image header is incomplete")
        return int(self.bits[self.position - count : self.position][::-1] or "0", 2)

    def read_integer(self, distribution: _Distribution) -> int:
        offset, count = distribution[self.read_bits(2)]
        return offset + self.read_bits(count)


def parse_header(codestream: bytes) -> ImageHeader:
    """Return the header of `codestream`. Raise FileFormatError for animations and extra channels other than alpha."""
    reader = _BitReader(codestream)
    if reader.read_bits(16) != 0x0AFF:
        raise ValueError("no codestream signature")
    header = ImageHeader(*_read_size(reader))
    if reader.read_bits(1):  # all_default
        return header
    has_extra_fields = reader.read_bits(1)
    if has_extra_fields:
        header.orientation = reader.read_bits(3) + 1
        if reader.read_bits(1):  # intrinsic size
            _read_size(reader)
        header.has_preview = bool(reader.read_bits(1))
        if header.has_preview:
            distribution = _PREVIEW_LENGTHS[reader.read_bits(1)]
            reader.read_integer(distribution)
            if not reader.read_bits(3):
                reader.read_integer(distribution)
        if reader.read_bits(1):
            raise FileFormatError(ANIMATION_MESSAGE)
    header.bit_depth = _read_bit_depth(reader)
    reader.read_bits(1)  # modular_16bit_buffers
    for _ in range(reader.read_integer(_EXTRA_CHANNEL_COUNT)):
        is_default = reader.read_bits(1)
        if header.has_alpha or not (is_default or reader.read_integer(_ENUM) == _ALPHA_CHANNEL):
            raise FileFormatError("has CMYK, depth, spot color or other extra channels; export it as TIFF")
        header.has_alpha = True
        if not is_default:
            _read_bit_depth(reader)
            reader.read_integer(_DIMENSION_SHIFT)
            reader.read_bits(8 * reader.read_integer(_NAME_LENGTH))
            header.is_premultiplied = bool(reader.read_bits(1))
    header.is_xyb = bool(reader.read_bits(1))
    header.color_offset = reader.position
    if not reader.read_bits(1):
        _read_color_encoding(reader, header)
    header.color_bits = reader.bits[header.color_offset : reader.position]
    header.has_tone_mapping = bool(has_extra_fields and not reader.read_bits(1))
    return header


def encode_color(is_gray: bool, cicp: tuple[int, int]) -> str | None:
    """Return the color encoding for the H.273 codes `cicp` as a bit string, or None if JPEG XL has none."""
    codes = next((codes for codes, primaries in _CICP_PRIMARIES.items() if primaries == cicp[0]), None)
    if codes is None or cicp[1] not in _CICP_TRANSFERS:
        return None
    color_space = [_GRAY, codes[0]] if is_gray else [_RGB, *codes]
    transfer = "0" + _encode_enum(cicp[1])  # no gamma
    return "00" + "".join(map(_encode_enum, color_space)) + transfer + _encode_enum(_RELATIVE_INTENT)


def replace_color(codestream: bytes, color_bits: str) -> bytes:
    """Return a lossless `codestream` that has no optional header fields, relabeled with the encoding `color_bits`."""
    header = parse_header(codestream)
    ending = "001"  # no extensions, and default transform data; zeros then pad the header to a whole byte
    header_size = (header.color_offset + len(header.color_bits) + len(ending) + 7) // 8
    bits = _unpack_bits(codestream[:header_size])[: header.color_offset] + color_bits + ending
    return int(bits[::-1], 2).to_bytes((len(bits) + 7) // 8, "little") + codestream[header_size:]


def _read_size(reader: _BitReader) -> tuple[int, int]:
    is_small = reader.read_bits(1)

    def read_length() -> int:
        return 8 * (reader.read_bits(5) + 1) if is_small else reader.read_integer(_LENGTH)

    height = read_length()
    if ratio_index := reader.read_bits(3):
        numerator, denominator = _ASPECT_RATIOS[ratio_index - 1]
        return height, height * numerator // denominator
    return height, read_length()


def _read_bit_depth(reader: _BitReader) -> int:
    is_float = reader.read_bits(1)
    bit_depth = reader.read_integer(_BIT_DEPTHS[is_float])
    reader.read_bits(4 if is_float else 0)  # exponent bits
    return bit_depth


def _read_color_encoding(reader: _BitReader, header: ImageHeader) -> None:
    header.has_icc_profile = bool(reader.read_bits(1))
    color_space = reader.read_integer(_ENUM)
    header.is_gray = color_space == _GRAY
    header.cicp = None
    if header.has_icc_profile:
        return
    if color_space == _XYB:
        raise FileFormatError("is stored for display in the XYB color space; export it as RGB")
    white_point = _read_chromaticities(reader, 2)
    primaries = 1 if header.is_gray else _read_chromaticities(reader, 6)
    has_gamma = reader.read_bits(1)
    transfer = reader.read_bits(24) if has_gamma else reader.read_integer(_ENUM)
    reader.read_integer(_ENUM)  # rendering intent
    if not has_gamma and (white_point, primaries) in _CICP_PRIMARIES:
        header.cicp = (_CICP_PRIMARIES[white_point, primaries], transfer)


def _read_chromaticities(reader: _BitReader, custom_count: int) -> int:
    """Return the code of a white point or of primaries, and skip the `custom_count` coordinates of a custom one."""
    code = reader.read_integer(_ENUM)
    for _ in range(custom_count if code == _CUSTOM else 0):
        reader.read_integer(_CHROMATICITY)
    return code


def _encode_enum(value: int) -> str:
    selector = max(index for index, (offset, _) in enumerate(_ENUM) if offset <= value)
    offset, count = _ENUM[selector]
    return f"{(value - offset) << 2 | selector:0{count + 2}b}"[::-1]


def _unpack_bits(data: bytes) -> str:
    return "".join(f"{byte:08b}"[::-1] for byte in data)
