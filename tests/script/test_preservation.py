"""Output preservation: keeping the class with no class images."""

import diffusers
import pytest
import tiny
import torch
import yaml
from runs import DATA, LINEAR, assert_same, differ, each, metrics, prior, train, trainer, watch_gradients

pytestmark = pytest.mark.usefixtures("no_plot")
KEEP = " --class_prompt 'a photo of ball' --output_preservation_weight 0.5 "


@pytest.fixture
def passes(monkeypatch):
    """The batches of the runs that follow."""
    batches, collate = [], trainer.collate_fn
    monkeypatch.setattr(trainer, "collate_fn", lambda *given: batches.append(collate(*given)) or batches[-1])
    return batches


@pytest.mark.slow
def test_the_term_and_its_gradient_are_those_of_the_stock_pipeline(passes, photos, tmp_path, monkeypatch, on_cpu):
    flags = f"--instance_data_dir {photos} --mask_dir {DATA / 'masks'} --train_text_encoder --max_grad_norm 0 "
    flags += "--learning_rate 1e-2 --gradient_checkpointing "
    train(tmp_path / "start", flags)
    gradients = watch_gradients(monkeypatch)
    for name, more in {"plain": "", "kept": KEEP}.items():
        train(tmp_path / name, flags + f"--init_lora {tmp_path / 'start'} --max_train_steps 1" + more)
    batch, pipe = passes[-2], diffusers.DiffusionPipeline.from_pretrained(DATA / "base")  # the photos' own pass
    noisy = diffusers.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(
        batch.latents, batch.noise, batch.time
    )

    def predict():
        return pipe.unet(noisy, batch.time, pipe.encode_prompt(["a photo of ball"] * 2, "cpu", 1, False)[0]).sample

    before = predict().detach()
    pipe.load_lora_weights(tmp_path / "start", weight_name="pytorch_lora_weights.safetensors")
    for part in (pipe.unet, pipe.text_encoder):
        part.requires_grad_(True)
    term = torch.nn.functional.mse_loss(predict(), before)
    weights = [
        value for part in (pipe.unet, pipe.text_encoder) for key, value in part.named_parameters() if "lora" in key
    ]
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(0.5 * term, weights)])
    (plain,), (kept,) = metrics(tmp_path / "plain"), metrics(tmp_path / "kept")
    assert kept["preservation_loss"] == pytest.approx(term.item(), rel=1e-3) and term > 1e-5
    assert kept["instance_loss"] == pytest.approx(plain["loss"], rel=1e-5) and "prior_loss" not in kept
    assert kept["loss"] == pytest.approx(plain["loss"] + 0.5 * term.item(), rel=1e-5)
    assert (gradients[1] - gradients[0] - expected).norm() < 1e-2 * expected.norm()


def test_each_caption_has_the_class_in_its_subjects_place(passes, photos, tmp_path):
    captions = {
        "SKS ball on the grass": "ball on the grass",
        "sks, ball, desks": "ball, desks",
        "a red sks beside a zwx cone": "a red ball beside a cone",
        "on the beach": "a photo of ball",
    }
    for number, caption in enumerate(captions):
        (photos / f"{number}.txt").write_text(caption)
    subjects = [
        {
            "instance_data_dir": str(photos),
            "instance_prompt": "a photo of sks ball",
            "class_prompt": "a photo of ball",
        },
        {"instance_data_dir": str(DATA / "masks"), "instance_prompt": "zwx cone", "class_prompt": "a cone"},
    ]
    (tmp_path / "subjects.yaml").write_text(yaml.safe_dump(subjects))
    flags = f"--concepts_list {tmp_path / 'subjects.yaml'} --output_preservation_weight 1 --train_batch_size 10"
    run = train(tmp_path / "out", flags + " --max_train_steps 1 --no_prepend_trigger")
    own, twins = ([example.prompt for example in batch.examples] for batch in passes)
    expected = captions | {"a photo of sks ball": "a photo of ball", "zwx cone": "a cone"}
    assert dict(zip(own, twins, strict=True)) == expected
    assert run.dataset.all_prompts() >= {*own, *twins}


@pytest.mark.slow
def test_it_resumes_exactly_and_any_split_gives_the_same(tmp_path):
    flags = LINEAR + KEEP + prior(tmp_path / "class", 2) + "--train_text_encoder --caption_dropout 0.3 "
    flags += "--max_train_steps 3 --checkpointing_steps 2 --logging_steps 1 "
    train(tmp_path / "whole", flags)
    train(tmp_path / "resumed", flags + f"--resume_from_checkpoint {tmp_path / 'whole/checkpoint-2'}")
    assert_same(tmp_path / "whole", tmp_path / "resumed")
    last = metrics(tmp_path / "whole")[-1] | {"seconds": 0}
    assert last["loss"] == pytest.approx(last["instance_loss"] + last["prior_loss"] + 0.5 * last["preservation_loss"])
    for more in ("--batch_splits 4 --no_cache_latents", "--train_batch_size 1 --gradient_accumulation_steps 2"):
        train(tmp_path / "split", flags + more)
        assert_same(tmp_path / "whole", tmp_path / "split", 1e-6)
        assert metrics(tmp_path / "split")[-1] | {"seconds": 0} == pytest.approx(last, rel=1e-3)


@each(tiny.PIPELINES, quick=["sdxl", "qwen_image"])
def test_each_family_starts_at_the_base_and_is_held_to_it(name, tiny_model, tmp_path):
    flags = (
        f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --learning_rate 1e-2 --logging_steps 1"
    )
    train(tmp_path / "plain", flags)
    train(tmp_path / "kept", flags + KEEP)
    first, second = (line["preservation_loss"] for line in metrics(tmp_path / "kept"))
    assert first < 1e-10 < second and differ(tmp_path / "plain", tmp_path / "kept")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --class_prompt"),
        ("--class_prompt 'A photo of sks ball'", "class_prompt without the trigger"),
        ("--class_prompt ball --full_finetune", "cannot be used together"),
    ],
)
def test_what_cannot_be_preserved_is_refused(flags, message, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, f"--output_preservation_weight 1 {flags}")


@pytest.mark.slow
def test_every_third_step_preserves_at_three_times_the_weight_and_resumes_so(tmp_path):
    flags = KEEP + "--output_preservation_interval 3 --learning_rate 1e-2 --logging_steps 1 --max_train_steps 6 "
    train(tmp_path / "a", flags + "--checkpointing_steps 2 --train_batch_size 1 --gradient_accumulation_steps 2")
    lines = metrics(tmp_path / "a")
    assert [line["step"] for line in lines if "preservation_loss" in line] == [3, 6]
    for line in lines:
        assert line["loss"] == pytest.approx(line["instance_loss"] + 1.5 * line.get("preservation_loss", 0))
    resume = f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-2'}"
    train(tmp_path / "b", flags + f"--train_batch_size 1 --gradient_accumulation_steps 2 {resume}")
    assert_same(tmp_path / "a", tmp_path / "b")
