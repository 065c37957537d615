"""From an image's file to the pixels that the model sees. Only the sandboxed process imports it."""

import base64
import binascii
import contextlib
import io
import struct

from PIL import Image, ImageOps

from moe_gateway.images.limits import LONGEST_SIDE, MOST_PIXELS, TOKEN_SIDE, TokenRange

_SIGNATURES = {b"\x89PNG": "PNG", b"\xff\xd8": "JPEG", b"GIF8": "GIF", b"RIFF": "WEBP"}
_PNG_SIGNATURE_BYTES = 8
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Pillow keeps a pixel in 4 bytes, and each step holds its input and its output. libwebp has two
# canvases of its own.
_BYTES_PER_PIXEL = {"PNG": 10, "JPEG": 12, "GIF": 10, "WEBP": 22}
_BYTES_PER_RESIZED_PIXEL = 12
_BYTES_PER_SIDE_PIXEL = 200  # the filter's weights, and a thin image widened to one token
_SPARE_BYTES = 4 << 20


class UnknownFormat(Exception):
    pass


class TooLarge(Exception):
    pass


class NeedsMemory(Exception):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


def file_in(encoded: bytes) -> bytes:
    """Decodes base64 in either alphabet, wrapped in lines or not, padded or not."""
    plain = encoded.translate(_URL_SAFE, b" \t\r\n=")
    try:
        whole = plain[:-1] if len(plain) % 4 == 1 else plain  # it was cut
        return base64.b64decode(whole + b"=" * (-len(whole) % 4), validate=True)
    except binascii.Error:
        raise UnknownFormat from None


def resized_rgb(file: bytes, tokens: TokenRange, allowance: int) -> Image.Image:
    """The first frame, upright, on white, with sides of whole tokens. A damaged file may raise
    anything."""
    format = next((name for start, name in _SIGNATURES.items() if file.startswith(start)), None)
    if format is None or (format == "WEBP" and file[8:12] != b"WEBP"):
        raise UnknownFormat

    def check_size(width: int, height: int) -> None:
        if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            limits = f"{MOST_PIXELS:,} in all and {LONGEST_SIDE:,} a side"
            raise TooLarge(f"has {width:,} x {height:,} pixels, and the limits are {limits}")
        nbytes = _SPARE_BYTES + 3 * len(file) + _BYTES_PER_PIXEL[format] * width * height
        nbytes += _BYTES_PER_RESIZED_PIXEL * tokens.most * TOKEN_SIDE**2
        nbytes += _BYTES_PER_SIDE_PIXEL * (width + height)
        if nbytes > allowance:
            raise NeedsMemory(nbytes)

    if format == "WEBP":  # merely opening one takes its memory
        check_size(*_webp_size(file))
    elif format == "GIF":
        check_size(*struct.unpack_from("<2H", file, 6))
    stream = _without_metadata(file) if format == "PNG" else io.BytesIO(file)
    image: Image.Image = Image.open(stream, formats=[format])
    check_size(*image.size)
    image.load()
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = _on_white(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    rows, columns = tokens.grid_for(image.height, image.width)
    return image.resize((columns * TOKEN_SIDE, rows * TOKEN_SIDE), Image.Resampling.BICUBIC)


def _without_metadata(png: bytes) -> io.BytesIO:
    """Pillow refuses a file for a text or a profile that is long or has a wrong checksum. Editors
    write both, and viewers skip them."""
    whole = memoryview(png)
    kept = io.BytesIO()
    at = kept.write(whole[:_PNG_SIGNATURE_BYTES])
    kind = b""
    while kind != b"IEND" and at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + length
        if kind in _PNG_PICTURE_CHUNKS:
            kept.write(whole[at:end])
        at = end
    kept.seek(0)
    return kept


def _webp_size(file: bytes) -> tuple[int, int]:
    kind = file[12:16]
    if kind == b"VP8X":
        return int.from_bytes(file[24:27], "little") + 1, int.from_bytes(file[27:30], "little") + 1
    if kind == b"VP8L":
        bits = int.from_bytes(file[21:25], "little")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<2H", file, 26)
    return width & 0x3FFF, height & 0x3FFF


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Scales 16 bits of grey, which `convert` would clip. One of its values may be transparent."""
    levels = [value >> 8 for value in range(1 << 16)]
    if isinstance(clear := grey.info.get("transparency"), int):
        levels[clear] = 255
    scaled = grey.convert("I").point(levels, "L")
    scaled.info.pop("transparency", None)
    return scaled


def _on_white(image: Image.Image) -> Image.Image:
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
