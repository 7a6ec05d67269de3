import datetime as dt
import io
import random
import struct
import zipfile
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as strategies
from PIL import Image

from petastorm_repeat._schema.codecs import decode_image
from petastorm_repeat.codecs import CompressedImageCodec, CompressedNdarrayCodec, NdarrayCodec, ScalarCodec
from petastorm_repeat.unischema import UnischemaField

pytestmark = pytest.mark.both
ARRAY_CODECS = [NdarrayCodec(), CompressedNdarrayCodec()]


def field_for(array):
    return UnischemaField("cell", array.dtype, array.shape)


def npy(header, values=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + values


@pytest.mark.slow
@pytest.mark.parametrize("codec", ARRAY_CODECS, ids=str)
@given(array=strategies.arrays(strategies.scalar_dtypes(), strategies.array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_and_numpy_reads_them(codec, array):
    array = array.T
    cell = codec.encode(field_for(array), array)
    loaded = np.load(io.BytesIO(cell))
    ours = codec.decode(field_for(array), bytes(cell))
    for decoded in (ours, loaded if isinstance(loaded, np.ndarray) else loaded["arr"]):
        assert (decoded.dtype, decoded.shape, decoded.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
    assert ours.flags.writeable


@pytest.mark.parametrize("codec", [*ARRAY_CODECS, CompressedImageCodec()], ids=str)
@pytest.mark.parametrize(
    "value",
    [np.zeros((0, 3), np.uint8), np.zeros((2, 3), np.int8), np.zeros((2, 3, 1), np.uint8), [[0] * 3] * 2],
    ids=["no rows", "type", "rank", "list"],
)
def test_a_value_that_does_not_fit_names_the_field(codec, value):
    with pytest.raises(ValueError, match="'cell'"):
        codec.encode(UnischemaField("cell", np.uint8, (2, None)), value)


def test_object_arrays_are_neither_written_nor_unpickled():
    array = np.array([{}], object)
    plain, archive = io.BytesIO(), io.BytesIO()
    np.save(plain, array)
    np.savez_compressed(archive, arr=array)
    for codec, stream in zip(ARRAY_CODECS, (plain, archive), strict=True):
        with pytest.raises(ValueError, match="Python objects"):
            codec.encode(field_for(array), array)
        with pytest.raises(ValueError, match="never loaded"):
            codec.decode(field_for(array), stream.getvalue())


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (b"", "not a .npy"),
        (
            npy("{'descr': '<f8', 'fortran_order': False, 'shape': (10000000000000,)}", b"12345678"),
            "holds 8 bytes",
        ),
        (npy("{'descr': '<f8', 'fortran_order': False, 'shape': (-1, -1)}", b"12345678"), "shape"),
        (npy("{'descr': 'M8[s/0]', 'fortran_order': False, 'shape': (1,)}", b"12345678"), "header"),
        (npy("(" * 5000), "header"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "claims"),
    ],
    ids=["empty", "huge", "negative", "unit", "nested", "long header"],
)
def test_a_lying_header_is_refused(cell, reason):
    with pytest.raises(ValueError, match=reason):
        NdarrayCodec().decode(None, cell)


def test_an_archive_that_claims_gigabytes_is_refused_unread():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("arr.npy", b"x")
        archive.getinfo("arr.npy").file_size = 3 * 2**30
    with pytest.raises(ValueError, match="inflates"):
        CompressedNdarrayCodec().decode(None, stream.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("codec", ARRAY_CODECS, ids=str)
def test_damaged_cells_give_an_array_or_a_value_error(codec):
    array, rng, refused = np.arange(6.0).reshape(2, 3), random.Random(0), 0
    for _ in range(3000):
        cell = codec.encode(field_for(array), array)
        for _ in range(rng.randint(1, 3)):
            cell[rng.randrange(len(cell))] = rng.choice([rng.randrange(256), *b"09,()'[]-"])
        try:
            assert codec.decode(None, bytes(cell)).nbytes == array.nbytes
        except ValueError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1), (4, 5, 3), (4, 5, 4)])
@pytest.mark.parametrize(("extension", "dtype"), [("png", np.uint8), ("png", np.uint16), ("tiff", np.uint16)])
def test_lossless_images_survive(shape, extension, dtype):
    image = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)[::-1]
    before, codec = image.copy(), CompressedImageCodec(extension)
    cell = bytes(codec.encode(field_for(image), image))
    out = np.empty(shape, dtype)
    assert decode_image(cell, out) is out
    for decoded in (codec.decode(field_for(image), cell), out, image):
        assert (decoded.dtype, decoded.tolist()) == (dtype, before.tolist())
    assert codec.decode(field_for(image), cell).flags.c_contiguous


@pytest.mark.parametrize("channels", [3, 4])
def test_another_library_sees_the_same_colours(channels):
    image = np.arange(6 * channels, dtype=np.uint8).reshape(2, 3, channels)
    cell = CompressedImageCodec().encode(field_for(image), image)
    assert np.asarray(Image.open(io.BytesIO(cell))).tolist() == image.tolist()


def test_quality_changes_a_jpeg_and_nothing_is_printed(capfd):
    image = np.random.default_rng(0).integers(255, size=(32, 32, 3), dtype=np.uint8)
    codecs = [CompressedImageCodec("jpeg", 10), CompressedImageCodec("jpeg", 95), CompressedImageCodec("png")]
    low, high, _ = (len(codec.encode(field_for(image), image)) for codec in codecs)
    assert low < high
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("extension", "image", "reason"),
    [
        ("jpeg", np.full((4, 4), 1000, np.uint16), "cannot hold uint16"),
        ("png", np.zeros((4, 4), np.float32), "cannot hold float32"),
        ("jpeg", np.zeros((4, 4, 4), np.uint8), "cannot hold 4 channels"),
        ("png", np.zeros((4, 4, 2), np.uint8), "has the shape"),
        ("nonsense", np.zeros((4, 4), np.uint8), "cannot write"),
    ],
)
def test_an_image_is_never_clipped(extension, image, reason):
    with pytest.raises(ValueError, match=f"'cell'.*{reason}"):
        CompressedImageCodec(extension).encode(field_for(image), image)


@pytest.mark.parametrize(
    ("extension", "dtype", "channels"),
    [("jp2", np.uint16, 1), ("jp2", np.uint16, 3), ("jp2", np.uint8, 4), ("webp", np.uint8, 3)],
)
def test_other_formats_are_exact(extension, dtype, channels):
    image = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(64, 64, channels), dtype=dtype)
    codec, field = CompressedImageCodec(extension), field_for(image)
    assert np.array_equal(codec.decode(field, codec.encode(field, image)), image)


@pytest.mark.parametrize(("extension", "channels"), [("webp", 4), ("pbm", 1), ("hdr", 3)])
def test_an_image_that_would_change_is_refused(extension, channels):
    image = np.random.default_rng(0).integers(255, size=(64, 64, channels), dtype=np.uint8)
    with pytest.raises(ValueError, match=r"'cell'.*back exactly; use 'png'"):
        CompressedImageCodec(extension).encode(field_for(image), image)


def test_text_is_stored_with_the_nuls_at_its_end():
    assert ScalarCodec("string").encode(UnischemaField("s", np.str_, ()), np.str_("a\0")) == "a\0"


def test_a_corrupt_or_misshapen_image_is_a_value_error():
    image = np.zeros((4, 4, 3), np.uint8)
    cell = CompressedImageCodec().encode(field_for(image), image)
    for damaged in (b"", b"junk", cell[:30]):
        with pytest.raises(ValueError, match="not an image"):
            decode_image(damaged)
    with pytest.raises(ValueError, match="declares uint8 of shape"):
        decode_image(cell, np.empty((4, 5, 3), np.uint8))


@pytest.mark.parametrize(
    ("spark_type", "value", "cell"),
    [
        ("int", np.array(3), 3),
        ("bigint", 2.0, 2),
        ("bigint", np.uint64(2**63 - 1), 2**63 - 1),
        ("double", np.float32(0.5), 0.5),
        ("boolean", np.bool_(False), False),
        ("string", np.str_("é"), "é"),
        ("binary", b"\xff\x00", bytearray(b"\xff\x00")),
        ("decimal(4,2)", Decimal("1.50"), Decimal("1.50")),
        ("date", np.datetime64("2020-01-02"), dt.date(2020, 1, 2)),
        (
            "timestamp",
            np.datetime64("2020-01-02T03", "ns"),
            dt.datetime(2020, 1, 2, 3, tzinfo=dt.timezone.utc),
        ),
    ],
)
def test_scalars_become_python_values(spark_type, value, cell):
    encoded = ScalarCodec(spark_type).encode(UnischemaField("cell", np.int64, ()), value)
    assert (type(encoded), encoded) == (type(cell), cell)


@pytest.mark.parametrize(
    ("spark_type", "value", "error"),
    [
        ("int", 1.9, ValueError),
        ("int", float("nan"), ValueError),
        ("tinyint", 128, ValueError),
        ("boolean", "false", ValueError),
        ("string", 3, ValueError),
        ("binary", 3, ValueError),
        ("date", np.datetime64("2020-01-02T03"), ValueError),
        ("timestamp", np.datetime64(1, "ns"), ValueError),
        ("int", [1], TypeError),
    ],
)
def test_a_scalar_is_never_altered(spark_type, value, error):
    with pytest.raises(error, match="'cell'"):
        ScalarCodec(spark_type).encode(UnischemaField("cell", np.int64, ()), value)


def test_a_scalar_codec_takes_pyspark_types_and_their_names():
    from pyspark.sql import types

    kinds = [types.ByteType(), types.ShortType(), types.IntegerType(), types.LongType(), types.FloatType()]
    kinds += [types.StringType(), types.DecimalType(12, 3), types.TimestampNTZType(), types.DateType()]
    for kind in kinds:
        assert ScalarCodec(kind).spark_dtype() == ScalarCodec(kind.simpleString()).spark_dtype() == kind
    assert str(ScalarCodec("int")) == "ScalarCodec(IntegerType())"
    for wrong in (types.IntegerType, "integr", np.int32):
        with pytest.raises(ValueError, match="Spark type must be"):
            ScalarCodec(wrong)
    with pytest.raises(ValueError, match="needs the shape"):
        ScalarCodec("int").encode(UnischemaField("cell", np.int32, (1,)), 1)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_must_be_whole_and_as_large_as_it_claims(progressive):
    def jpeg(image):
        stream = io.BytesIO()
        # A comment that looks like the end of the image, as an embedded thumbnail's end does.
        Image.fromarray(image).save(
            stream, "jpeg", progressive=progressive, optimize=True, comment=b"\xff\xd9"
        )
        return stream.getvalue()

    assert decode_image(jpeg(np.zeros((3000, 3000), np.uint8))).shape == (3000, 3000)
    cell = jpeg(np.random.default_rng(0).integers(255, size=(48, 40, 3), dtype=np.uint8))
    assert decode_image(cell + b"padding").tolist() == decode_image(cell).tolist()
    for length in range(2, len(cell)):
        with pytest.raises(ValueError, match=r"cut short|not an image"):
            decode_image(cell[:length])
    with pytest.raises(ValueError, match="claims 8000x8000"):
        decode_image(cell.replace(struct.pack(">HH", 48, 40), struct.pack(">HH", 8000, 8000), 1))


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
@pytest.mark.parametrize("progressive", [0, 1])
@pytest.mark.parametrize("shape", [(1, 1, 3), (17, 33, 3), (64, 48, 3), (9, 9)])
def test_a_jpeg_has_the_pixels_that_opencv_gives(sampling, progressive, shape):
    import cv2

    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    data = cv2.imencode(".jpg", noise, [*options, cv2.IMWRITE_JPEG_PROGRESSIVE, progressive])[1]
    expected = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    expected = expected[..., ::-1] if len(shape) == 3 else expected
    with_stray_bytes = data.tobytes().replace(b"\xff\xda", b"\0\0\xff\xda", 1)
    for cell in (data, with_stray_bytes):
        np.testing.assert_array_equal(decode_image(cell), expected, strict=True)
        np.testing.assert_array_equal(decode_image(cell, np.zeros(shape, np.uint8)), expected, strict=True)
    with pytest.raises(ValueError, match="the field declares"):
        decode_image(data, np.zeros((70, 70, 3), np.uint8))
