"""The photos of one folder."""

from pathlib import Path

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key
from dreambooth_tools.basics.notes import counted, note, refuse
from dreambooth_tools.data import other_pictures
from dreambooth_tools.data.captions import (
    NO_COLUMN,
    caption_suffixes,
    metadata_files,
    read_captions,
    read_keyed_captions,
    read_listed_captions,
)
from dreambooth_tools.data.doubts import KEEP_FLAG, doubt, keeps_doubtful
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files
from dreambooth_tools.data.lost_captions import check_lost_captions
from dreambooth_tools.data.other_pictures import leave_out
from dreambooth_tools.data.pair_names import separate_references

UNREAD_PHOTO_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".jxl", ".jp2", ".psd"}


def candidate_files(folder: Path, flag: str, args: Args) -> list[Path]:
    """The files below a folder that nothing has ruled out yet."""
    everything = list_files(folder, flag, folders_in_use(args))
    if not images_in(everything):
        raise UserError(f"{flag} {folder} holds no images. Put JPEG, PNG, WebP, AVIF, TIFF, BMP or HEIC files in it.")
    files = other_pictures.without_our_pictures(everything, args)
    if flag == "--validation_data_dir":
        return files
    return other_pictures.without_side_folders(files, folder, flag)


def check_other_files(files: list[Path], folder: Path, args: Args) -> None:
    """Account for the files that are neither images nor captions."""
    metadata = metadata_files(files)
    known = {*images_in(files), *metadata}
    skipped = [path for path in files if path not in known and path.suffix.lower() not in caption_suffixes(args)]
    stems = {path_key(path.with_suffix("")) for path in images_in(files)}
    unread = [path for path in skipped if path.suffix.lower() in UNREAD_PHOTO_SUFFIXES]
    unread = [path for path in unread if path_key(path.with_suffix("")) not in stems]
    if unread:
        doubt(args, "These photos cannot be read", unread, "Save each as JPEG or PNG", "train without them")
    if skipped:
        note(f"left out: {counted(skipped, 'file')}, neither image nor caption", skipped)

    has_captions = metadata or any(path.suffix.lower() in caption_suffixes(args) for path in files)
    if args.caption_column not in (None, NO_COLUMN) and not has_captions:
        problem = f"--caption_column {args.caption_column} finds no metadata.jsonl or metadata.csv in {folder}"
        refuse(args, f"{problem}. Give the file of captions that name, or remove the flag to train without captions.")


def folder_photos(folder: Path, flag: str, args: Args, metadata_file: str | None = None) -> list[Photo]:
    """The images below a folder, with the texts of their captions, and the masks and references beside them."""
    files = candidate_files(folder, flag, args)
    pairs: dict[Path, list[Path]] = {}
    if args.pair_endings and not (flag == "--validation_data_dir" and args.validation_reference_dir):
        files, pairs = separate_references(files, args)
    files, masks = other_pictures.separate_masks(files, args)
    if not images_in(files):
        remedy = f"Put photos in it, or add {KEEP_FLAG} to train on generated pictures."
        raise UserError(f"{flag} {folder} holds only masks, or pictures that this trainer made. {remedy}")
    outputs = other_pictures.files_in_output_folders(files, folder, args)
    metadata = [path for path in metadata_files(files) if path not in outputs]
    listed = read_listed_captions(metadata, files, args)
    if metadata_file:
        listed |= read_keyed_captions(Path(metadata_file), images_in(files))
    files = leave_out(files, outputs - listed.keys(), "in a folder named like another program's samples")
    if flag == "--validation_data_dir":  # it need not have the photos' metadata
        args = Args(**vars(args) | {"caption_column": None})
    else:
        other_pictures.check_one_subject(images_in(files), folder, flag, args)
    check_other_files(files, folder, args)

    captions = read_captions(files, listed, args)
    check_lost_captions([path for path in files if path.suffix.lower() not in UNREAD_PHOTO_SUFFIXES], captions, args)
    images = list(captions)
    if not keeps_doubtful(args):
        others = other_pictures.pictures_in_unlisted_folders(captions, listed, {path.parent for path in metadata})
        images = leave_out(images, others, "in a folder of which the metadata lists none")
    unlisted = [path for path in images if path not in listed and not captions[path]]
    if unlisted and any(path in listed for path in images):
        if flag == "--dataset_name":  # as in the datasets library
            images = leave_out(images, unlisted, "not in the data set's metadata")
        else:
            note(f"assumed: the metadata omits {counted(unlisted, 'photo')} only for want of a caption", unlisted)
    other_pictures.check_readme({path: captions[path] for path in images}, listed, folder, args)

    photos = []
    for path in images:
        mask = masks.get(path_key(path.with_suffix("")))
        references = tuple(Photo(str(each)) for each in pairs.get(path, []))
        photos.append(Photo(str(path), captions[path], mask=Photo(str(mask)) if mask else None, references=references))
    return photos
