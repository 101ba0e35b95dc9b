"""Giving each photo its mask. One that this package has made says so, and names the photo that it is of."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from PIL import Image, PngImagePlugin

from dreambooth_tools.data.images import Photo, decode, to_mask
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pairing import Namesakes
from dreambooth_tools.data.views import has_same_shape
from dreambooth_tools.utils.console import counted, note, warn_of_no_effect
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import atomic_write, path_key, read_png_text, sha256
from dreambooth_tools.utils.manifest import PICTURE_MARK

MASK_OF = "mask_of"  # the PNG's text that holds the photo's digest
FLOOR_OF_MADE_MASKS = 0.1  # such a mask may miss a part of the subject


def made_for(mask: Photo) -> str | None:
    """The digest of the photo that a mask was made for, or None if the user has drawn it."""
    return read_png_text(Path(mask.name)).get(MASK_OF)


def with_mask(photo: Photo, mask: Photo, options: DataOptions) -> Photo:
    """The photo with its mask, once that is checked."""
    digest = made_for(mask)
    if digest not in (None, photo.digest):
        raise UserError(f"{mask.name} was made for another picture than {photo.name}. Add --mask_missing to renew it.")
    image, size = decode(mask, 64)
    if not has_same_shape(size, photo.size):
        raise UserError(f"{mask.name} has another shape than {photo.name}. Draw the mask over the whole photo.")
    if not to_mask(image).getbbox():
        raise UserError(f"{mask.name} is all black, so nothing would be learnt. Paint the subject white.")
    usual_floor = FLOOR_OF_MADE_MASKS if digest else 0.0
    floor = usual_floor if options.mask_floor is None else options.mask_floor
    return replace(photo, mask=replace(mask, digest=sha256(Path(mask.name)), floor=floor))


def with_their_folders(photos: Sequence[Photo], options: DataOptions) -> Iterator[tuple[Photo, Namesakes | None]]:
    """Each photo with the folder of masks that is its subject's, or else the run's."""
    namesakes = cache(partial(Namesakes, options=options, may_be_absent=options.mask_missing))
    for photo in photos:
        if photo.subject.mask_dir:
            yield photo, namesakes(photo.subject.mask_dir, "mask_dir")
        else:
            yield photo, namesakes(options.mask_dir, "--mask_dir") if options.mask_dir else None


def with_masks(photos: Sequence[Photo], options: DataOptions) -> list[Photo]:
    """The photos with their masks, checked: those in --mask_dir or their subject's, or else those beside them."""
    result = []
    passed_over = []
    for row, (photo, folder) in enumerate(with_their_folders(photos, options)):
        found = folder and folder.find(folder.stem_for(photo, row), photo, "mask")
        if found and options.mask_missing and made_for(found) not in (None, photo.digest):
            found = None
        if folder and not (found or options.mask_missing):
            folder.refuse_photo(photo, row, "mask")
        if found and photo.mask and photo.mask.name != found.name:
            passed_over.append(photo.mask.name)
        mask = found or photo.mask
        result.append(with_mask(photo, mask, options) if mask else photo)
    if passed_over:
        note(f"left out: {counted(passed_over, 'mask')} beside the photos, in favour of --mask_dir", passed_over)
    if options.mask_floor and not (options.mask_missing or any(photo.mask for photo in result)):
        warn_of_no_effect("--mask_floor has no effect on photos without masks")
    return result


def where_masks_belong(photos: Sequence[Photo], options: DataOptions) -> dict[Photo, Path]:
    """The file for each photo that has no mask."""
    paths: dict[Photo, Path] = {}
    owners: dict[str, Photo] = {}
    for row, (photo, folder) in enumerate(with_their_folders(photos, options)):
        if photo.mask or not folder:
            continue
        paths[photo] = Path(f"{folder.stem_for(photo, row)}.png")
        owner = owners.setdefault(path_key(paths[photo]), photo)
        if owner.digest != photo.digest:
            raise UserError(f"{owner.name} and {photo.name} would share the mask {paths[photo]}. Rename one of them.")
    return paths


def save_made_mask(mask: Image.Image, photo: Photo, path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", PICTURE_MARK)
    text.add_text(MASK_OF, photo.digest)
    if path.exists() and not made_for(Photo(str(path))):  # the user's own, which --exclude hides
        raise UserError(f"The mask of {photo.name} would replace {path}. Move that, or choose another --mask_dir.")
    with atomic_write(path) as temporary:
        mask.save(temporary, "PNG", pnginfo=text)
