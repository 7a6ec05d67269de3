import io
import os
import random
import struct

import cv2
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.codecs import CompressedImageCodec
from petastorm_repeat.errors import DecodeFieldError
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.images import file_of, picture
from tests.support.stores import write, write_sidecar

PICTURE = picture(120, 200)
FILES = {
    **{kind: file_of(PICTURE, kind) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP")},
    **{f"PNG {mode}": file_of(PICTURE.convert(mode), "PNG") for mode in ("L", "LA", "RGBA", "P")},
    **{f"JPEG {mode}": file_of(PICTURE.convert(mode)) for mode in ("L", "CMYK")},
    **{f"JPEG turned {n}": file_of(PICTURE, orientation=n) for n in range(2, 9)},
    "progressive": file_of(PICTURE, progressive=True),
}


def images_in(folder, files, size, make=make_reader, **options):
    url = write(folder / "data.parquet", {"image": files})
    return [each.image for each in make(url, decode_images={"image": size}, **options)]


MODES = {
    "JPEG": ["RGB", "L", "CMYK"],
    "PNG": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "TIFF": ["RGB", "RGBA", "L", "LA", "P", "CMYK", "1"],
    "WEBP": ["RGB", "RGBA"],
    "AVIF": ["RGB", "RGBA", "L"],
    "GIF": ["P", "L"],
    "BMP": ["RGB", "RGBA", "L", "P"],
    "JPEG2000": ["RGB", "RGBA", "L"],
    "PPM": ["RGB", "L"],
}


def draw_file(rng, kind):
    image = picture(*(rng.choice([rng.randint(16, 40), rng.randint(40, 260)]) for _ in "hw"))
    image.putalpha(rng.randint(0, 255))
    mode, orientation = rng.choice(MODES[kind]), rng.randint(1, 8)
    # Dithering would make noise, on which no two ways of resizing agree.
    image = image.convert("RGB") if mode in "P1" else image
    image = image.convert(mode, dither=Image.Dither.NONE, palette=Image.Palette.ADAPTIVE)
    options = {"speed": 10} if kind == "AVIF" else {}
    if kind == "JPEG":
        options = {"progressive": rng.random() < 0.3, "subsampling": rng.randint(0, 2)}
    xmp, place = (
        f'<rdf:Description tiff:Orientation="{orientation}"/>',
        rng.choice(["exif", "xmp", "text", ""]),
    )
    if kind == "PNG" and place in ("xmp", "text"):
        exif, options["pnginfo"] = Image.Exif(), PngImagePlugin.PngInfo()
        exif[0x0112] = orientation
        profile = ("Raw profile type exif", f"\nexif\n 32\n{exif.tobytes().hex()}")
        add = options["pnginfo"].add_itxt if place == "xmp" else options["pnginfo"].add_text
        add(*(("XML:com.adobe.xmp", xmp) if place == "xmp" else profile), zip=rng.random() < 0.5)
    elif place == "xmp":
        options["xmp"] = xmp.encode()
    return file_of(image, kind, orientation if place == "exif" else None, **options)


@pytest.mark.both
@pytest.mark.parametrize("kind", MODES)
def test_drawn_images_are_as_pillow_has_them(tmp_path, kind):
    """The mean difference is under 1 of 255 at full size, and under 4 from its bilinear resizing."""
    rng = random.Random(kind)
    files = [draw_file(rng, kind) for _ in range(int(os.environ.get("IMAGES", 24)))]
    uprights = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB") for file in files]
    for size in (None, (16, 17), *((rng.randint(16, 200), rng.randint(16, 200)) for _ in range(3))):
        for number, image in enumerate(images_in(tmp_path, files, size, shuffle_row_groups=False)):
            upright = uprights[number]
            expected = np.asarray(upright if size is None else upright.resize(size[::-1], Image.BILINEAR))
            assert (image.shape, image.dtype, image.flags.writeable) == (expected.shape, np.uint8, True)
            assert np.abs(image.astype(int) - expected).mean() < (4 if size else 1), (number, size)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_stripes_are_averaged_where_the_other_side_grows(tmp_path, axes):
    stripes = np.tile(np.array([255, 0, 0], np.uint8), (20, 300)).transpose(axes)
    (image,) = images_in(tmp_path, [file_of(Image.fromarray(stripes), "PNG")], (32, 32))
    assert np.abs(image.astype(int) - 85).max() <= 8


@pytest.mark.parametrize("extension", [".png", ".tiff", ".jp2", ".pnm"])
@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3)])
def test_more_than_eight_bits_are_refused_and_the_remedy_works(tmp_path, extension, shape):
    file = cv2.imencode(extension, np.full(shape, 4095, np.uint16))[1].tobytes()
    with pytest.raises(DecodeFieldError, match=r"has 16 bits.*IMREAD_UNCHANGED"):
        images_in(tmp_path, [file], None)

    def decode(row):
        return {"image": cv2.imdecode(np.frombuffer(row["image"], np.uint8), cv2.IMREAD_UNCHANGED)}

    assert next(make_reader(tmp_path, transform_spec=TransformSpec(decode))).image.min() > 4090


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    file = bytearray(FILES["PNG"])
    file[16:24] = struct.pack(">II", 20_000, 20_000)
    with pytest.raises(DecodeFieldError, match=r"20000x20000 pixels.*max_image_pixels=150_000_000"):
        images_in(tmp_path, [bytes(file)], (8, 8))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_limit_on_pixels_can_be_set(tmp_path, kind):
    field = UnischemaField("image", np.uint8, (None, None, 3), CompressedImageCodec(kind.lower()))
    write(tmp_path / "data.parquet", {"image": [FILES[kind]]})
    write_sidecar(tmp_path, unischema=Unischema("Images", [field]))
    for options in ({"decode_images": {"image": None}}, {}, {"transform_spec": TransformSpec(dict)}):
        assert next(make_reader(tmp_path, max_image_pixels=24_000, **options)).image.shape == (120, 200, 3)
        with pytest.raises(DecodeFieldError, match="120x200 pixels"):
            next(make_reader(tmp_path, max_image_pixels=23_999, **options))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_metadata_is_no_bad_row(tmp_path, kind):
    (image,) = images_in(tmp_path, [file_of(PICTURE, kind, exif=b"Exif\0\0not a TIFF")], None)
    assert image.shape == (120, 200, 3)


@pytest.mark.parametrize("declared", [[], [("image", np.uint8, (8, 9, 3), False)]])
@pytest.mark.parametrize("form", ["row", "pandas", "numpy"])
def test_a_transform_may_return_pillows_images(tmp_path, form, declared):
    def mirror(image):
        return ImageOps.mirror(Image.fromarray(image))

    function, make, options = {
        "row": (lambda row: {"image": mirror(row["image"])}, make_reader, {}),
        "pandas": (lambda frame: frame.assign(image=frame["image"].map(mirror)), make_batch_reader, {}),
        "numpy": (
            lambda a: {"image": list(map(mirror, a["image"]))},
            make_batch_reader,
            {"batch_format": form},
        ),
    }[form]
    files, spec = [FILES["PNG"], FILES["JPEG L"]], TransformSpec(function, declared, **options)
    plain = np.array(images_in(tmp_path, files, (8, 9), make))
    assert np.array_equal(images_in(tmp_path, files, (8, 9), make, transform_spec=spec), plain[..., ::-1, :])


@pytest.mark.parametrize(
    ("size", "decoded"), [((14, 15), 15), ((16, 30), 30), ((60, 10), 60), ((61, 10), 120)]
)
def test_a_jpeg_is_decoded_no_larger_than_it_must_be(tmp_path, monkeypatch, size, decoded):
    heights, resize = [], cv2.resize
    monkeypatch.setattr(
        cv2, "resize", lambda image, *a, **k: heights.append(len(image)) or resize(image, *a, **k)
    )
    images_in(tmp_path, [FILES["JPEG"]], size)
    assert heights == [decoded]


def test_hugging_faces_structs_make_batches_and_reach_a_transform(tmp_path):
    files = [{"bytes": file, "path": "a.jpg"} for file in FILES.values()]
    (batch,) = images_in(tmp_path, files, (8, 9), make_batch_reader)
    assert batch.shape == (len(FILES), 8, 9, 3)
    flip = TransformSpec(lambda row: {"image": row["image"][::-1]})
    assert np.array_equal(images_in(tmp_path, files, (8, 9), transform_spec=flip), batch[:, ::-1])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"bytes": FILES["JPEG"][:-200], "path": None}, "cut short"),
        ({"bytes": FILES["PNG"][:-200], "path": None}, "not an image"),
        ({"bytes": FILES["WEBP"][:-200], "path": None}, "not an image"),
        ({"bytes": file_of(PICTURE, "PNG", 6)[:-13] + bytes(13), "path": None}, "not an image"),
        ({"bytes": b"", "path": None}, "not an image"),
        ({"bytes": None, "path": "cat.jpg"}, "holds no file's bytes.*cat.jpg"),
        (None, "holds no file's bytes, but None"),
    ],
)
def test_what_is_no_whole_image_is_named(tmp_path, cell, message):
    files = pa.array([{"bytes": FILES["PNG"], "path": "a"}, cell])
    with pytest.raises(DecodeFieldError, match=f"{message}.*on_bad_row.*row 1 of"):
        images_in(tmp_path, files, (8, 8))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (["image"], "must map column names"),
        ({"image": 224}, "must map column names"),
        ({"image": (0, 4)}, "at least 1"),
        ({"absent": None}, r"Choose from \['image', 'path'\]"),
        ({"path": None}, "must name columns of bytes"),
    ],
)
def test_bad_arguments(tmp_path, images, message):
    with pytest.raises(ValueError, match=message):
        make_reader(write(tmp_path / "a", {"image": [b""], "path": ["a"]}), decode_images=images)
