"""Booru tags, from tiny taggers with chosen weights. No published tagger has been run."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image
from runs import PROMPT, train, trainer
from safetensors.torch import save_file

from dreambooth_tools import caption

pytestmark = pytest.mark.usefixtures("no_plot")
TAGS = {"general": 9, "long_hair": 0, "outdoors": 0, "^_^": 0, "hatsune_miku": 4, "indoors": 0}  # with categories
LOGITS = torch.tensor([5.0, 1.0, 3.0, 0.0, 5.0, -2.0])


def save_wd_tagger(folder):
    """In the layout of SmilingWolf's repositories."""
    shape = {"img_size": 16, "patch_size": 8, "embed_dim": 12, "depth": 1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=len(TAGS), **shape)
    folder.mkdir()
    weights = {"head.weight": torch.zeros(len(TAGS), 12), "head.bias": LOGITS}
    save_file(model.state_dict() | weights, folder / "model.safetensors")
    settings = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3, "num_classes": len(TAGS)}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": len(TAGS), "model_args": shape}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}))
    rows = [f"{index},{name},{category},1" for index, (name, category) in enumerate(TAGS.items())]
    (folder / "selected_tags.csv").write_text("\n".join(["tag_id,name,category,count", *rows]))
    return folder


def save_classifier(folder, problem_type="multi_label_classification"):
    labels = [{9: "rating:", 4: "character:", 0: ""}[category] + name for name, category in TAGS.items()]
    shape = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(**shape, id2label=dict(enumerate(labels)), problem_type=problem_type)
    model = transformers.ViTForImageClassification(config)
    model.classifier.load_state_dict({"weight": torch.zeros(len(TAGS), 12), "bias": LOGITS})
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def written(photos, model, *more):
    line = ["--instance_data_dir", photos, "--instance_prompt", PROMPT, "--model", model, *more]
    caption.main(caption.parse_args(list(map(str, line))))
    return (photos / "0.txt").read_text().removeprefix("a photo of [trigger], ")


@pytest.mark.parametrize("save", [save_wd_tagger, save_classifier])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tags", "outdoors, long hair, ^_^\n"),
        ("--tag_threshold 0.9", "outdoors\n"),
        ("--tags --preset person", "outdoors, ^_^\n"),
    ],
)
def test_the_sure_tags_are_written_without_ratings_and_names(save, flags, expected, photos, tmp_path):
    assert written(photos, save(tmp_path / "tagger"), *flags.split()) == expected


def test_a_wd_tagger_sees_the_picture_padded_with_white_and_in_bgr(tmp_path):
    (photos := tmp_path / "red").mkdir()
    Image.new("RGB", (64, 32), "red").save(photos / "0.png")
    seen = []

    def watch(module, inputs):
        if isinstance(module, timm.models.VisionTransformer):
            seen.append(inputs[0][0])

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        written(photos, save_wd_tagger(tmp_path / "tagger"))
    assert seen[0][:, 8, 8].tolist() == [-1, -1, 1] and seen[0][:, 0, 8].tolist() == [1, 1, 1]


def test_the_trainer_writes_tags_too_and_a_model_that_is_no_tagger_is_refused(photos, tiny_model, tmp_path):
    for model in (tiny_model("dino"), save_classifier(tmp_path / "one", "single_label_classification")):
        with pytest.raises(trainer.UserError, match="Cannot load --model.*Give the Hub id or folder of a tagger"):
            written(photos, model, "--tags")
    tagging = f"--caption_missing --caption_tags --caption_model {save_wd_tagger(tmp_path / 'tagger')}"
    run = train(tmp_path / "out", f"--instance_data_dir {photos} {tagging}")
    assert {photo.caption for photo in run.dataset.photos} == {f"{PROMPT}, outdoors, long hair, ^_^"}
