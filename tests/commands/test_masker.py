"""--mask_missing and --mask_floor."""

import shlex
import shutil

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image
from runs import DATA, assert_same, data_options, differ, snapshot, train, trainer

from dreambooth_tools import check
from dreambooth_tools.cli.masker import DEFAULT_MODEL
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def masking(tiny_model):
    return f" --mask_missing --mask_model {tiny_model('sam')} --subject_score_model {tiny_model('dino')} "


def make_masks(photos, folder, flags):
    line = f"--instance_data_dir {photos} --mask_dir {folder} --output {folder.parent / 'check.png'} {flags}"
    check.main(check.parse_args(shlex.split(line)))


def floors(photos, folder, flags=""):
    options = data_options(f"--instance_data_dir {photos} --mask_dir {folder} {flags}")
    return [photo.mask.floor for photo in find_photos(options)]


@pytest.mark.oldest
def test_only_missing_masks_are_made_and_only_those_have_a_floor(photos, masking, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    Image.new("L", (32, 32), 255).save(masks / "1.bmp")
    before = snapshot(photos), snapshot(masks)["1.bmp"]
    make_masks(photos, masks, masking)
    assert sorted(snapshot(masks)) == ["0.png", "1.bmp", "2.png", "3.png", "4.png"]
    assert (snapshot(photos), snapshot(masks)["1.bmp"]) == before
    assert floors(photos, masks) == [0.1, 0, 0.1, 0.1, 0.1] and floors(photos, masks, "--mask_floor 0.3") == [0.3] * 5


def test_the_mask_of_a_photo_that_was_replaced_is_refused_or_renewed(photos, masking, tmp_path):
    make_masks(photos, masks := tmp_path / "masks", masking)
    before = snapshot(masks)
    shutil.copy(DATA / "second_subject" / "0.png", photos / "2.png")
    with pytest.raises(trainer.UserError, match="2.png was made for another picture.*Add --mask_missing"):
        floors(photos, masks)
    make_masks(photos, masks, masking)
    assert [name for name, stamp in snapshot(masks).items() if stamp != before[name]] == ["2.png"]


def test_a_run_keeps_its_masks_trains_under_them_and_resumes(photos, masking, tmp_path):
    flags = f"--instance_data_dir {photos} "
    before = snapshot(photos)
    train(tmp_path / "made", flags + masking + "--max_train_steps 1")
    masks = snapshot(tmp_path / "made" / "masks")
    train(tmp_path / "made", flags + masking + "--resume_from_checkpoint latest")
    assert len(masks) == 5 and snapshot(tmp_path / "made" / "masks") == masks and snapshot(photos) == before
    train(tmp_path / "given", flags + f"--mask_dir {tmp_path / 'made' / 'masks'}")
    assert_same(tmp_path / "made", tmp_path / "given")


def test_a_floor_weighs_the_background_as_that_grey_would(photos, tmp_path):
    for name, black in (("black", 0), ("grey", 51)):
        (tmp_path / name).mkdir()
        mask = Image.new("L", (32, 32), black)
        mask.paste(255, (0, 0, 16, 32))
        for index in range(5):
            mask.save(tmp_path / name / f"{index}.png")
    flags = f"--instance_data_dir {photos} --adam_epsilon 1e-2 --learning_rate 1e-2 --mask_dir {tmp_path}/"
    for name, more in {"floor": "black --mask_floor 0.2", "as_grey": "grey", "none": "black"}.items():
        train(tmp_path / name, flags + more)
    assert_same(tmp_path / "floor", tmp_path / "as_grey", 1e-7)
    assert differ(tmp_path / "floor", tmp_path / "none")


def test_a_style_has_no_subject_to_mask(tmp_path, no_model):
    with pytest.raises(trainer.UserError, match="--mask_missing needs a subject"):
        train(tmp_path / "out", "--preset style --mask_missing")


@pytest.mark.evaluation
def test_the_real_models_outline_what_the_photos_share(real_model, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    face = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).crop((160, 90, 370, 340))
    truths = []
    for index, corner in enumerate([(30, 40), (260, 200), (150, 120)]):
        photo = Image.new("RGB", (512, 512), ("tan", "skyblue", "olive")[index])
        photo.paste(face, corner)
        photo.save(photos / f"{index}.png")
        truths.append(Image.new("1", photo.size))
        truths[-1].paste(1, (*corner, corner[0] + face.width, corner[1] + face.height))
    models = f"--mask_model {real_model(DEFAULT_MODEL)} --subject_score_model {real_model(DEFAULT_SUBJECT_MODEL)}"
    make_masks(photos, tmp_path / "masks", "--mask_missing " + models)
    for index, truth in enumerate(map(np.asarray, truths)):
        mask = np.asarray(Image.open(tmp_path / "masks" / f"{index}.png").resize((512, 512))) > 127
        assert (mask & truth).sum() / (mask | truth).sum() > 0.6
