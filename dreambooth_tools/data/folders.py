"""The photos of one folder."""

from pathlib import Path

from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key
from dreambooth_tools.data.captions import CAPTION_SUFFIXES, METADATA_NAMES, read_captions
from dreambooth_tools.data.images import IMAGE_SUFFIXES, Photo
from dreambooth_tools.data.listing import (
    folders_in_use,
    images_in,
    keep_the_subjects_files,
    list_files,
    separate_masks,
)


def folder_photos(folder: Path, flag: str, args: Args) -> list[Photo]:
    """The images below a folder, with their captions and the masks that lie beside them."""
    files = list_files(folder, flag, folders_in_use(args))
    if flag != "--validation_data_dir":
        files = keep_the_subjects_files(files, folder, flag)
    files, masks = separate_masks(files)
    if not images_in(files):
        raise UserError(f"{flag} {folder} holds no images. Put JPEG, PNG, WebP, AVIF, TIFF, BMP or HEIC files in it.")

    others = [path for path in files if path.suffix.lower() not in (*IMAGE_SUFFIXES, *CAPTION_SUFFIXES)]
    skipped = [path for path in others if path.name.lower() not in METADATA_NAMES]
    if skipped:
        warn(f"Skipped, as not images of a known kind: {format_first_few(skipped)}.")
    if args.caption_column and skipped == others:
        warn("--caption_column has no effect on a folder without metadata.jsonl or metadata.csv.")

    photos = []
    for path, caption in read_captions(files, args, only_listed=flag == "--dataset_name").items():
        mask = masks.get(path_key(path.with_suffix("")))
        photos.append(Photo(str(path), caption, mask=Photo(str(mask)) if mask else None))
    return photos
