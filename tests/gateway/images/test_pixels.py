"""Files as people's tools save them give the pixels of a clean one."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from moe_gateway.images import pixels
from moe_gateway.images.limits import TokenRange
from tests.support.gateway.pictures import noise, saved, screenshot

AS_IT_IS = TokenRange(1, 1024)
CLEAN = screenshot(192, 128)


def decoded(file, tokens=AS_IT_IS, allowance=1 << 30):
    return np.asarray(pixels.resized_rgb(file, tokens, allowance)).astype(int)


def see_through(mode):
    """What is white in the clean picture is transparent, and black beneath."""
    values = np.array(CLEAN.convert("RGBA"))
    values[(values == 255).all(-1)] = 0
    image = Image.fromarray(values)
    return image.quantize() if mode == "P" else image


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_with(extra, at=33):
    """By default it follows the header."""
    file = saved(CLEAN)
    return file[:at] + extra + file[at:]


def png_of(samples, colour_type):
    """Pillow writes no colour in 16 bits."""
    header = struct.pack(">2I5B", samples.shape[1], samples.shape[0], 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


LONG = b"name\0\0" + zlib.compress(bytes(3 << 20))
FRAMES = {"save_all": True, "append_images": [noise(192, 128)]}
EXACT = {
    "png": lambda: saved(CLEAN),
    "alpha": lambda: saved(see_through("RGBA")),
    "palette": lambda: saved(CLEAN.quantize()),
    "palette with alpha": lambda: saved(see_through("P")),
    "16 bits": lambda: png_of(np.asarray(CLEAN).astype(int) * 257, 2),
    "turned png": lambda: turned("PNG"),
    "animated png": lambda: saved(CLEAN, **FRAMES),
    "a long text": lambda: png_with(chunk(b"zTXt", LONG)),
    "a long text at its end": lambda: png_with(chunk(b"zTXt", LONG), -12),
    "a long profile": lambda: png_with(chunk(b"iCCP", LONG)),
    "a text with a wrong checksum": lambda: png_with(chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)),
    "gif": lambda: saved(see_through("RGBA"), "GIF"),
    "animated gif": lambda: saved(CLEAN, "GIF", **FRAMES),
    "webp": lambda: saved(see_through("RGBA"), "WEBP", lossless=True),
    "turned webp": lambda: turned("WEBP", lossless=True),
    "animated webp": lambda: saved(CLEAN, "WEBP", lossless=True, **FRAMES),
    "bytes after its end": lambda: saved(CLEAN) + b"\n\0junk",
}
LOSSY = {
    "jpeg": lambda: saved(CLEAN, "JPEG", quality=95),
    "progressive": lambda: saved(CLEAN, "JPEG", quality=95, progressive=True),
    "cmyk": lambda: saved(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "turned jpeg": lambda: turned("JPEG", quality=95),
    "damaged exif": lambda: saved(CLEAN, "JPEG", quality=95, exif=b"Exif\0\0junk"),
    "two pictures": lambda: saved(CLEAN, "MPO", quality=95, **FRAMES),
    "lossy webp": lambda: saved(CLEAN, "WEBP", quality=95),
}


@pytest.mark.parametrize("name", EXACT | LOSSY)
def test_a_variant_gives_the_clean_picture(name):
    error = np.abs(decoded((EXACT | LOSSY)[name]()) - np.asarray(CLEAN)).mean()
    assert error <= (0 if name in EXACT else 3)


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_grey_keeps_its_levels(mode):
    grey = CLEAN.convert("L")
    wide = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    file = saved(wide if mode == "I;16" else grey.convert(mode))
    assert np.array_equal(decoded(file), np.asarray(grey.convert("RGB")))


def test_base64_as_tools_write_it():
    file = saved(noise(9, 7))
    usual = base64.b64encode(file)
    wrapped = base64.encodebytes(file).replace(b"\n", b"\r\n")
    for text in usual, usual.rstrip(b"="), wrapped, base64.urlsafe_b64encode(file):
        assert pixels.file_in(text) == file


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_sizes_are_judged_before_any_pixel_is_decoded(format, monkeypatch):
    file = saved(noise(200, 100), format)
    with pytest.raises(pixels.NeedsMemory):
        decoded(file, allowance=1 << 20)
    monkeypatch.setattr(pixels, "MOST_PIXELS", 200 * 100 - 1)
    with pytest.raises(pixels.TooLarge, match="200 x 100"):
        decoded(file[: len(file) // 2])


@pytest.mark.parametrize("size", [(1, 1), (1, 60_000), (60_000, 1), (250, 250), (8000, 8000)])
@pytest.mark.parametrize("tokens", [(1, 1), (64, 64), (64, 1024), (4096, 4096)])
def test_no_shape_passes_the_limit_on_tokens(size, tokens):
    rows, columns = TokenRange(*tokens).grid_for(*size)
    assert min(rows, columns) >= 1 and rows * columns <= tokens[1]


@pytest.mark.slow
def test_sizes_and_pixels_are_those_of_transformers():
    from tests.support.references.transformers_vision import preprocess

    for width, height in (1920, 1080), (1280, 720), (100, 37), (10, 900), (333, 2000):
        image = noise(width, height)
        ours = decoded(saved(image, compress_level=0), TokenRange(64, 1024))
        theirs = preprocess([image], least_tokens=64)
        assert theirs["image_grid_thw"].tolist() == [[1, len(ours) // 16, ours.shape[1] // 16]]
        unresized = preprocess([Image.fromarray(ours.astype(np.uint8))])
        assert theirs["pixel_values"].equal(unresized["pixel_values"])
