"""Captions from .txt files, metadata files and data sets."""

import json

import datasets
import pytest
from PIL import Image
from runs import DATA, assert_same, data_options, noted, train, trainer

from dreambooth_tools.data.training_set import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")
EXPECTED = ['sks, "é" 狗', "None", "", "", ""]


def captions(photos, flags=""):
    return [
        photo.caption for photo in find_photos(data_options(f"--instance_data_dir {photos} --trigger sks {flags}"))
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sidecars(photos, encoding):
    (photos / "0.txt").write_bytes('sks, "é"\r\n狗\r\n'.encode(encoding))
    (photos / "1.TXT").write_bytes("None".encode(encoding))
    (photos / "2.txt").write_bytes(" \r\n".encode(encoding))
    assert captions(photos, "--no_prepend_trigger") == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'file_name,text\n0.png,"sks, ""é"" 狗"\n1.png,None\n2.png,\n'),
        (
            "Metadata.CSV",
            '\ufeffMy photos;\r\n\r\nCaption;File Name\r\n"sks, ""é"" 狗";0.PNG\r\n;\r\nNone;.\\1.png\r\n',
        ),
        ("metadata.csv", 'sep=\t\nid\tfilename\tprompt\n7\t0.png\tsks, "é" 狗\n8\t1.png\tNone'),
        (
            "metadata.jsonl",
            '{"file_name": "0.png", "text": "sks, \\"é\\" 狗"}\n\n{"File_Name": "1.png", "Text": "None"}',
        ),
    ],
)
def test_metadata_as_people_save_it(photos, name, text):
    (photos / name).write_bytes(text.encode())
    assert captions(photos, "--no_prepend_trigger") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", b"file_name,text\n0.png,sks, on grass", "line 2, has more cells"),
        ("metadata.csv", b"0.png,sks", "no header"),
        ("metadata.csv", b"file_name,text,caption\n0.png,a,b", "--caption_column"),
        ("metadata.csv", b"file_name,text\n0.png,a\n0.png,b", "second caption"),
        ("metadata.csv", b'file_name,text\n0.png,"a\n1.png,b', "quotes"),
        ("metadata.jsonl", b'{"file_name": "0.png", "text": ["a"]}', "line 1"),
        ("metadata.jsonl", b"[" * 100_000, "line 1"),
        ("0.txt", "é".encode("cp1252"), "Save it as UTF-8"),
        ("0.txt", b"a" * 70_000, "over the limit of 64 KiB"),
    ],
    ids=range(9),
)
def test_an_ambiguous_file_is_named(photos, name, content, message):
    (photos / name).write_bytes(content)
    with pytest.raises(trainer.UserError, match=message) as error:
        captions(photos)
    assert name in str(error.value)


def write_metadata(photos, names):
    rows = [json.dumps({"file_name": name, "text": f"sks {index}"}) for index, name in enumerate(names)]
    (photos / "metadata.jsonl").write_text("\n".join(rows))


def test_photos_that_were_converted_keep_their_captions(photos):
    write_metadata(photos, ["0.jpg", "1.JPEG", "2", "3.png", "4.webp"])
    assert captions(photos) == [f"sks {index}" for index in range(5)] and not noted()
    write_metadata(photos, ["0.jpg", "0.webp"])
    with pytest.raises(trainer.UserError, match="Two rows .*0.png"):
        captions(photos)


@pytest.mark.parametrize("name", ["IMG_4.png", "old/4.png"])
def test_a_row_without_its_photo_is_refused_if_a_photo_lacks_its_row(name, photos):
    write_metadata(photos, ["0.png", "1.png", "2.png", "3.png", name])
    with pytest.raises(trainer.UserError, match=f"{name}, which is not there.* Mend its file names, or add --keep"):
        captions(photos)
    assert captions(photos, "--include 4.png")[3:] == ["sks 3", ""]
    assert captions(photos, "--keep_doubtful_pictures")[3:] == ["sks 3", ""]
    (photos / "4.png").unlink()
    assert len(captions(photos)) == 4 and "left out: 1 row of the metadata" in noted()


def test_captions_that_were_asked_for_must_exist_and_can_be_declined(photos):
    (photos / "captions.csv").write_text("file_name,text\n0.png,sks")
    with pytest.raises(trainer.UserError, match="--caption_column text finds no metadata"):
        captions(photos, "--caption_column text")
    (photos / "captions.csv").rename(photos / "metadata.csv")
    assert captions(photos, "--caption_column text")[0] == "sks"
    assert captions(photos, "--caption_column none") == [""] * 5


def test_a_data_sets_captions_are_not_dropped_unless_the_user_says_so(tmp_path):
    rows = datasets.Dataset.from_dict({"image": [Image.new("RGB", (32, 32))], "text": ["sks a"]})
    rows.save_to_disk(tmp_path / "set")
    flags = f"--dataset_name {tmp_path / 'set'} "
    with pytest.raises(trainer.UserError, match="--caption_column text .* or --caption_column none"):
        find_photos(data_options(flags))
    assert [photo.caption for photo in find_photos(data_options(flags + "--caption_column none"))] == [""]
    datasets.DatasetDict(test=rows, validation=rows).save_to_disk(tmp_path / "splits")
    with pytest.raises(trainer.UserError, match="no split called train: test, validation"):
        find_photos(data_options(f"--dataset_name {tmp_path / 'splits'} --caption_column text"))


def test_a_data_set_trains_as_the_folder_does(tmp_path):
    paths = sorted((DATA / "subject").glob("*.png"))
    rows = {
        "picture": [Image.open(path) for path in paths],
        "words": [text.read_text() for text in sorted(DATA.glob("subject/*.txt"))] + [None, ""],
    }
    datasets.Dataset.from_dict(rows).to_parquet(tmp_path / "set" / "train.parquet")
    flags = f"--dataset_name {tmp_path / 'set'} --cache_dir {tmp_path / 'cache'} --image_column picture "
    train(tmp_path / "a")
    train(tmp_path / "b", flags + "--caption_column words")
    assert_same(tmp_path / "a", tmp_path / "b")
    with pytest.raises(trainer.UserError, match="--caption_column text .*words"):
        train(tmp_path / "c", flags + "--caption_column text")


def test_a_folder_given_as_a_data_set_loses_no_image(photos, tmp_path):
    (photos / "0.png").rename(photos / "my-train-1.png")
    assert len(train(tmp_path / "out", f"--dataset_name {photos}").dataset.photos) == 5
