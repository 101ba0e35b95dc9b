"""Photo folders as people have them: the model sees what a viewer shows."""

import io
import os
import struct
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms
from runs import DATA, assert_same, data_options, prior, train, trainer

from dreambooth_tools.data.images import Photo, decode, measure
from dreambooth_tools.data.training_set import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")
QUADRANTS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [128, 128, 128]]], dtype=np.uint8)
PICTURE = Image.fromarray(QUADRANTS.repeat(32, axis=0).repeat(48, axis=1))


def seen(path):
    """The size that the trainer takes the photo to have, and the colour amid each quadrant that the model gets."""
    (photo,) = measure([Photo(str(path))])
    pixels, _ = trainer.View.at(photo, (32, 48)).load("lanczos")
    return photo.size, ((pixels[:, 8::16, 12::24].permute(1, 2, 0) + 1) * 127.5).numpy()


def assert_seen(path, expected, tolerance=1):
    size, colours = seen(path)
    assert size == (64, 96)
    np.testing.assert_allclose(colours, np.broadcast_to(expected, colours.shape), atol=tolerance)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tiff", "heic"])
def test_exif_rotation(suffix, tmp_path):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert_seen(tmp_path / f"a.{suffix}", QUADRANTS, 8)


@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("CMYK", "jpg"), ("CMYK", "tif"), ("RGB", "BMP")])
def test_colour_modes(mode, suffix, tmp_path):
    (PICTURE.quantize(4) if mode == "P" else PICTURE.convert(mode)).save(tmp_path / f"a.{suffix}")
    assert_seen(tmp_path / f"a.{suffix}", QUADRANTS, 4)


@pytest.mark.parametrize(
    ("value", "suffix"), [(np.uint8(128), "png"), (np.uint16(32896), "png"), (np.float32(0.502), "tif")]
)
def test_mid_grey_at_any_depth(value, suffix, tmp_path):
    Image.fromarray(np.full((64, 96), value)).save(tmp_path / f"a.{suffix}")
    assert_seen(tmp_path / f"a.{suffix}", 128)


@pytest.mark.parametrize(
    ("mode", "colour", "shown"), [("RGBA", (9, 200, 9, 0), 255), ("LA", (0, 128), 127), ("P", 0, 255)]
)
def test_transparency_is_shown_on_white(mode, colour, shown, tmp_path):
    Image.new(mode, (96, 64), colour).save(tmp_path / "a.png", **{"transparency": 0} if mode == "P" else {})
    assert_seen(tmp_path / "a.png", shown)


def test_an_icc_profile_is_applied_and_a_broken_one_passed_over(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")  # red and blue
    PICTURE.save(tmp_path / "a.png", icc_profile=swapped)
    PICTURE.save(tmp_path / "b.png", icc_profile=b"nonsense")
    assert_seen(tmp_path / "a.png", QUADRANTS[..., ::-1], 2)
    assert_seen(tmp_path / "b.png", QUADRANTS)


def test_a_large_jpeg_keeps_its_size_but_is_not_decoded_whole(tmp_path):
    PICTURE.resize((3000, 2000)).save(tmp_path / "a.jpg")
    image, size = decode(Photo(str(tmp_path / "a.jpg")), 64)
    assert (image.size, size) == ((375, 250), (2000, 3000))


def test_a_crop_is_a_window_on_the_resized_and_mirrored_photo():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 128, 3), dtype=np.uint8))
    view = trainer.View(Photo("", size=(64, 128)), (32, 32), 0, 5, True)
    expected = np.asarray(noise.resize((64, 32), Image.LANCZOS))[:, ::-1][:, 5:37]
    np.testing.assert_allclose(view.crop(noise, Image.LANCZOS).permute(1, 2, 0) * 255, expected, atol=1.01)


def test_names_nesting_clutter_and_listing_order_change_nothing(photos, tmp_path, monkeypatch, capsys):
    train(tmp_path / "a", f"--instance_data_dir {photos} --max_train_steps 3")
    for index, name in enumerate(["A [1].PNG", "b c.png", "d/test_1.png", "e.png", "狗.png"]):
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / f"{index}.png").rename(photos / name)
    (photos / ".ipynb_checkpoints").mkdir()
    for name in (".DS_Store", "._e.png", ".ipynb_checkpoints/e.png", "e.cr2"):
        (photos / name).write_text("no image")
    (photos / "d" / "loop").symlink_to(photos)
    walk = os.walk
    monkeypatch.setattr(os, "walk", lambda *a, **k: ((root, d, names[::-1]) for root, d, names in walk(*a, **k)))
    train(tmp_path / "b", f"--instance_data_dir {photos} --max_train_steps 3")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert "e.cr2" in capsys.readouterr().out
    (photos / "e.cr2").rename(photos / "raw.cr2")  # now it is a photo that would be lost
    with pytest.raises(trainer.UserError, match="cannot be read: .*raw.cr2. Save each as JPEG"):
        train(tmp_path / "c", f"--instance_data_dir {photos}")


def test_only_missing_class_images_are_drawn(photos, tmp_path):
    classes = photos / "class"  # within the photos, where it must not count as photos
    classes.mkdir()
    PICTURE.save(classes / "class-00001.png")
    (classes / ".DS_Store").write_text("")
    (classes / "notes.md").write_text("")
    run = train(
        tmp_path / "out", prior(classes, 4) + f"--instance_data_dir {photos} --prior_generation_precision bf16"
    )
    images = [Image.open(path) for path in sorted(classes.glob("*.png"))]
    assert len({image.tobytes() for image in images}) == len(images) == 4
    assert images[0].tobytes() == PICTURE.tobytes()
    assert (len(run.dataset.photos), run.family.denoiser.dtype) == (5, torch.float32)


def huge_bmp():
    buffer = io.BytesIO()
    Image.new("1", (8, 8)).save(buffer, "BMP")
    return buffer.getvalue()[:18] + struct.pack("<ii", 20_000, 20_000) + buffer.getvalue()[26:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.png", (DATA / "subject" / "0.png").read_bytes()[:-150], "Cannot decode .*cut.png"),
        ("empty.jpg", b"", "Cannot decode .*empty.jpg"),
        ("huge.bmp", huge_bmp(), "huge.bmp has over 250 million pixels"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic", "phone.HEIC .* pip install pillow-heif"),
    ],
    ids=range(4),
)
def test_a_bad_image_is_named_before_the_model_loads(name, content, message, photos, tmp_path, no_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (photos / name).write_bytes(content)
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path / "out", f"--instance_data_dir {photos}")


def test_a_small_photo_is_kept_with_a_warning(capsys):
    assert len(find_photos(data_options("--resolution 64"))) == 5
    assert "Smaller than --resolution 64" in capsys.readouterr().out


def test_a_mask_is_cropped_and_flipped_with_its_photo(tmp_path):
    shape = Image.fromarray((np.random.default_rng(0).random((32, 64)) > 0.5).astype(np.uint8) * 255)
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
    shape.save(tmp_path / "photos" / "a.bmp")
    Image.merge("LA", [shape.point(lambda _: 0), shape]).save(tmp_path / "masks" / "a.png")  # a cut-out
    flags = f"--instance_data_dir {tmp_path / 'photos'} --mask_dir {tmp_path / 'masks'}"
    (photo,) = find_photos(data_options(flags))
    pixels, mask = trainer.View.at(photo, (32, 32), 0.2, flip=True).load("lanczos")
    assert torch.equal(pixels[:1] > 0, mask > 0.5)
    shape.save(tmp_path / "photos" / "b.bmp")
    with pytest.raises(trainer.UserError, match="no mask for .*b.bmp"):
        find_photos(data_options(flags))
