import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.errors import DecodeFieldError
from tests.support.images import file_of, picture
from tests.support.stores import write

PICTURE = picture(120, 200)
FILES = {
    **{kind: file_of(PICTURE, kind) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP")},
    **{f"PNG {mode}": file_of(PICTURE.convert(mode), "PNG") for mode in ("L", "LA", "RGBA", "P")},
    **{f"JPEG {mode}": file_of(PICTURE.convert(mode)) for mode in ("L", "CMYK")},
    **{f"JPEG turned {n}": file_of(PICTURE, orientation=n) for n in range(2, 9)},
    "progressive": file_of(PICTURE, progressive=True),
}
# OpenCV has learnt these since the oldest version that is supported.
NEWER = {
    "GIF": file_of(PICTURE, "GIF"),
    **{f"{kind} turned": file_of(PICTURE, kind, 6) for kind in ("PNG", "WEBP", "TIFF")},
}


def images_in(folder, files, size, make=make_reader, **options):
    url = write(folder / "data.parquet", {"image": files})
    return [each.image for each in make(url, decode_images={"image": size}, **options)]


@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.both) for name in FILES), *NEWER])
def test_an_image_is_as_pillow_has_it_upright(tmp_path, name):
    file = (FILES | NEWER)[name]
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    for size in (None, (14, 15), (50, 30), (300, 310)):
        (image,) = images_in(tmp_path, [file], size)
        expected = np.asarray(upright if size is None else upright.resize(size[::-1], Image.BILINEAR))
        assert (image.shape, image.dtype) == (expected.shape, np.uint8)
        assert np.abs(image.astype(int) - expected).mean() < 4, size


@pytest.mark.parametrize(
    ("size", "decoded"), [((14, 15), 15), ((16, 30), 30), ((60, 10), 60), ((61, 10), 120)]
)
def test_a_jpeg_is_decoded_no_larger_than_it_must_be(tmp_path, monkeypatch, size, decoded):
    import cv2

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
