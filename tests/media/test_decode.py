"""The image decoders against Pillow, on files as cameras and programs write them."""

import io
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

WIDTH, HEIGHT = 37, 22


def picture(mode="RGB", seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)
    image = Image.fromarray(noise).convert("RGBA" if "A" in mode else "RGB")
    return Image.frombytes(mode, image.size, noise) if mode == "CMYK" else image.convert(mode)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def as_pillow_sees(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"), int)


@pytest.fixture
def decode(tessera, tmp_path):
    """decode(*files) gives each one's pixels, or the message that refuses it."""

    def result(path):
        error = path.with_suffix(".error")
        if error.exists():
            return error.read_text()
        with Image.open(path.with_suffix(".ppm")) as image:
            return np.asarray(image, int)

    def run(*files):
        paths = [tmp_path / str(number) for number in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        subprocess.run([Path(tessera).parent / "tests/print_image", *paths], check=True)
        return [result(path) for path in paths]

    return run


def png(width, height, depth, colour, rows, interlaced=0):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced))
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def interlaced_png():
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    pixels = np.asarray(picture())
    rows = [row for y, x, dy, dx in [*passes, (1, 0, 2, 1)] for row in pixels[y::dy, x::dx]]
    return png(WIDTH, HEIGHT, 8, 2, rows, interlaced=1)


def ycck_jpeg():
    file = bytearray(saved(picture("CMYK"), "JPEG"))
    file[file.index(b"Adobe") + 11] = 2  # The marker's colour transform.
    return bytes(file)


ANIMATED = {"save_all": True, "append_images": [picture(seed=1)]}
JPEG = saved(picture(), "JPEG")
FILES = {
    f"png-{mode}": saved(picture(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")
}
FILES |= {f"jpeg-{mode}": saved(picture(mode), "JPEG") for mode in ("L", "RGB", "CMYK")}
FILES |= {f"{kind}-animated": saved(picture(), kind, **ANIMATED) for kind in ("png", "webp", "gif")}
FILES |= {
    "png-palette-alpha": saved(picture("P"), "PNG", transparency=bytes(range(0, 256, 2))),
    "png-colour-key": saved(picture(), "PNG", transparency=picture().getpixel((0, 0))),
    "png-interlaced": interlaced_png(),
    "jpeg-progressive": saved(picture(), "JPEG", progressive=True),
    "jpeg-444": saved(picture(), "JPEG", subsampling=0, restart_marker_rows=1),
    "jpeg-ycck": ycck_jpeg(),
    "jpeg-with-a-trailer": JPEG + b"a motion photo's video",
    "jpeg-with-stray-bytes": JPEG.replace(b"\xff\xda", b"\0\0\xff\xda", 1),
    "jpeg-of-two-pictures": saved(picture(), "MPO", **ANIMATED),
    "webp-lossy": saved(picture(), "WEBP"),
    "webp-alpha": saved(picture("RGBA"), "WEBP"),
    "webp-lossless": saved(picture("RGBA"), "WEBP", lossless=True),
    "gif": saved(picture("P"), "GIF", interlace=False),
    "gif-interlaced": saved(picture("P"), "GIF", interlace=True),
    "gif-transparent": saved(picture("P"), "GIF", transparency=picture("P").getpixel((0, 0))),
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows(decode, name):
    np.testing.assert_allclose(decode(FILES[name])[0], as_pillow_sees(FILES[name]), atol=1)


def test_sixteen_bits_are_scaled(decode):  # Pillow clips grey, and cuts colours.
    deep = np.random.default_rng(0).integers(0, 65536, (HEIGHT, WIDTH, 3)).astype(">u2")
    colour, grey = decode(png(WIDTH, HEIGHT, 16, 2, deep), png(WIDTH, HEIGHT, 16, 0, deep[..., 0]))
    np.testing.assert_array_equal(colour, np.round(deep / 257))
    np.testing.assert_array_equal(grey, np.round(deep[..., [0, 0, 0]] / 257))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_in_either_byte_order(decode, kind):
    files = []
    for endian in "<>":
        for orientation in range(10):  # 0 and 9 mean nothing.
            exif = Image.Exif()
            exif.endian = endian
            exif.update({0x10F: "A maker", 0x112: orientation})
            files.append(saved(picture(), kind, exif=exif))
    for file, pixels in zip(files, decode(*files), strict=True):
        np.testing.assert_allclose(pixels, as_pillow_sees(file), atol=1)


@pytest.mark.parametrize("name", ["png-RGB", "jpeg-RGB", "jpeg-progressive", "webp-lossy", "gif"])
def test_a_truncated_file_is_refused(decode, name):
    file = FILES[name]
    for message in decode(*(file[:end] for end in range(12, len(file) - 20, 23))):
        assert isinstance(message, str) and "damaged" in message and "ends too soon" in message


def test_lost_data_is_refused(decode):
    spoilt = bytearray(FILES["png-RGB"])
    spoilt[len(spoilt) // 2] ^= 1
    png_error, jpeg_error = decode(bytes(spoilt), JPEG[:-200] + JPEG[-2:])
    assert "damaged PNG" in png_error and "damaged JPEG" in jpeg_error


def test_a_format_that_tessera_lacks_is_named(decode):
    files = {kind: saved(picture(), kind) for kind in ("AVIF", "TIFF", "BMP", "PDF")}
    files |= {"HEIC": b"\0\0\0\x18ftypheic\0\0\0\0", "SVG": b'<?xml version="1.0"?>\n<svg/>'}
    *messages, text, nothing = decode(*files.values(), b"Hello", b"")
    for kind, message in zip(files, messages, strict=True):
        assert f"in the {kind} format" in message
    assert text == nothing == "is not a PNG, JPEG, WebP or GIF image"
