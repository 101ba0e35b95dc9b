"""Motion preservation: keeping a video model's motion on clips that the base has generated."""

from itertools import pairwise

import pytest
import torch
from runs import LINEAR, PROMPT, assert_same, checked_job, metrics, stock, train, trainer, watch_gradients, words

from dreambooth_tools.training import motion
from dreambooth_tools.utils import hash_of

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
BASE = "--pretrained_model_name_or_path"
KEEP = " --motion_preservation_weight 0.5 --motion_clips 2 --motion_clip_frames 9 "


@pytest.fixture(autouse=True)
def small_clips(monkeypatch):
    monkeypatch.setattr(motion, "SIDE", 32)
    monkeypatch.setattr(motion, "INFERENCE_STEPS", 3)


def test_the_clips_the_term_and_its_gradient_are_those_of_the_stock_pipeline(tiny_model, tmp_path, monkeypatch):
    flags = f"{BASE} {tiny_model('wan')} --max_grad_norm 0 --learning_rate 3e-2 "
    train(tmp_path / "start", flags)
    batches, collate = [], trainer.collate_fn
    monkeypatch.setattr(trainer, "collate_fn", lambda *given: batches.append(collate(*given)) or batches[-1])
    gradients = watch_gradients(monkeypatch)
    for name, more in {"plain": "", "kept": KEEP}.items():
        run = train(tmp_path / name, flags + f"--init_lora {tmp_path / 'start'} --max_train_steps 1" + more)
    batch, pipe = batches[-1], stock(tiny_model("wan"))
    (example,) = batch.examples
    length = {"max_sequence_length": run.args.max_sequence_length}
    settings = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 3, "guidance_scale": 5}
    generator = torch.manual_seed(hash_of(run.args.seed, "clip", example.clip))
    clip = pipe(PROMPT, generator=generator, output_type="latent", **settings, **length).frames
    torch.testing.assert_close(batch.latents, clip, atol=1e-4, rtol=0)

    def movement():
        noisy = (1 - batch.time) * clip + batch.time * batch.noise
        text = pipe.encode_prompt(example.prompt, do_classifier_free_guidance=False, **length)[0]
        prediction = pipe.transformer(noisy, 1000 * batch.time, text).sample
        frames = (noisy - batch.time * prediction)[0].unbind(1)
        distances = torch.stack([(after - before).norm(dim=0) for before, after in pairwise(frames)])
        return distances / len(frames[0]) ** 0.5

    usual = movement().detach()
    pipe.load_lora_weights(tmp_path / "start", weight_name="pytorch_lora_weights.safetensors")
    weights = [value.requires_grad_() for key, value in pipe.transformer.named_parameters() if "lora" in key]
    gain = movement() - usual
    term = (torch.where(gain > 0, 0.09, 1) * gain**2).mean()
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(0.5 * term, weights)])
    (plain,), (kept,) = metrics(tmp_path / "plain"), metrics(tmp_path / "kept")
    assert kept["motion_loss"] == pytest.approx(term.item(), rel=1e-3) and term > 1e-6
    assert kept["instance_loss"] == pytest.approx(plain["loss"], rel=1e-5)
    assert kept["loss"] == pytest.approx(plain["loss"] + 0.5 * term.item(), rel=1e-5)
    assert (gradients[1] - gradients[0] - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("name", ["wan", pytest.param("wan22", marks=pytest.mark.slow)])
def test_every_second_step_keeps_the_motion_and_a_resume_and_the_memory_options_change_nothing(
    name, tiny_model, tmp_path
):
    flags = KEEP + LINEAR + f"{BASE} {tiny_model(name)} --output_preservation_interval 2 --max_train_steps 4 "
    flags += "--class_prompt 'a photo of ball' --output_preservation_weight 1 --logging_steps 1 "
    flags += "--expert_steps 2 " if name == "wan22" else ""
    train(tmp_path / "a", flags + "--checkpointing_steps 3")
    lines = metrics(tmp_path / "a")
    assert [line["step"] for line in lines if "motion_loss" in line] == [2, 4]
    for line in lines:
        terms = 2 * line.get("preservation_loss", 0) + line.get("motion_loss", 0)
        assert line["loss"] == pytest.approx(line["instance_loss"] + terms)
    train(tmp_path / "b", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-3'}")
    assert_same(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "c", flags + "--joint_preservation --batch_splits 2 --no_cache_latents --gradient_checkpointing")
    assert_same(tmp_path / "a", tmp_path / "c", tolerance=1e-5)


def test_the_preset_keeps_a_video_models_motion_even_without_a_class(tiny_model, tmp_path):
    flags = "--preset subject --subject_score_model none "
    args = checked_job(words(tmp_path, flags + f"--max_train_steps 8 {BASE} {tiny_model('wan')}")).args
    assert args.motion_preservation_weight and args.output_preservation_interval == 4
    assert not checked_job(words(tmp_path, flags)).args.motion_preservation_weight


def test_a_model_of_pictures_has_no_motion_to_keep(tmp_path, capsys):
    train(tmp_path, KEEP)
    assert "--motion_preservation_weight has no effect" in capsys.readouterr().out
    assert not any("motion_loss" in line for line in metrics(tmp_path))


def test_clips_of_one_frame_are_refused(tiny_model, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match="without motion. Give 5 or more"):
        train(tmp_path, f"{BASE} {tiny_model('wan')} {KEEP} --motion_clip_frames 1")
