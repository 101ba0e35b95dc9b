"""What a whole job copies and multiplies, as the simulated device sees it. Run with: pytest --simulated"""

import re
import shutil
from types import SimpleNamespace

import hub_layouts
import job_counts
import memory_check
import psutil
import pytest
import real_shapes
import simulated_tables
import torch
from job_steps import in_place_of_the_loop
from runs import (
    DATA,
    LINEAR,
    SAMPLES,
    assert_same,
    checked_job,
    each,
    run_words,
    train,
    trainer,
    with_last_folders,
    words,
)
from simulated_device import METER, without_values

from dreambooth_tools.memory.checkpointing import repeated_blocks
from dreambooth_tools.utils.console import say_notes
from dreambooth_tools.utils.devices import release_memory

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
GIB = 2**30
KEEP = " --class_prompt ball --output_preservation_weight 1 "


def frozen_size(module, pattern=""):
    weights = module.named_parameters()
    return sum(weight.nbytes for name, weight in weights if not weight.requires_grad and re.search(pattern, name))


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((16, 8), (8, 8), "more than 16 rows"),
        ((17, 12), (8, 12), "multiples of 8"),
        ((17, 8), (4, 8), "multiples of 8"),
    ],
)
def test_the_device_refuses_the_int8_products_that_cuda_refuses(left, right, message):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.int8, device="sim")

    with pytest.raises(RuntimeError, match=message):
        torch._int_mm(ones(*left), ones(*right).T)
    with pytest.raises(RuntimeError, match="by columns"):
        torch._int_mm(ones(17, 8), ones(8, 8))
    assert torch._int_mm(ones(17, 8), ones(8, 8).T).cpu().unique().tolist() == [8]


@each(
    ["flux", "z_image", "qwen_image", "sd3", "klein", "flux2", "chroma", "krea2", "sdxl", "qwen21", "anima", "flux3"],
    quick=["flux"],
)
def test_int8_swaps_offloads_and_samples_without_changing_a_bit(name, tiny_model, tmp_path, capsys):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --train_batch_size 1 " + SAMPLES
    flags += "--quantize int8 --mixed_precision bf16 --num_validation_images 1 "
    train(tmp_path / "a", flags)
    train(tmp_path / "b", flags + "--blocks_to_swap 2 --swap_modulation --swap_prefetch --offload")
    assert_same(tmp_path / "a", tmp_path / "b")
    first, second = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{run}/samples/*"))] for run in "ab")
    assert first and first == second
    assert "--quantize int8 is fast only with --compile" in capsys.readouterr().out


@each(["flux", "qwen_image", "sd3"], quick=["flux"])
@pytest.mark.parametrize("more", ["", "--gradient_checkpointing --swap_prefetch"])
def test_modulation_layers_come_in_once_a_step(name, more, tiny_model, per_step, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --mixed_precision bf16 "
    train(tmp_path / "a", flags + "--max_train_steps 3")
    plain = per_step("in")[-1]
    run = train(tmp_path / "b", flags + f"--max_train_steps 3 --swap_modulation {more}")
    blocks = repeated_blocks(run.family.denoiser)
    modulation = sum(frozen_size(block, r"(norm\w*\.linear|_mod\.1)\.weight") for block in blocks)
    assert per_step("in")[-1] - plain == modulation > 0
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_a_joint_pass_brings_a_block_in_three_times_and_not_five(tiny_model, per_step, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('klein')} --resolution 16 " + KEEP + LINEAR
    copied = []
    blocks = repeated_blocks(train(tmp_path / "plain", flags).family.denoiser)
    plain = per_step("in")[-1]
    for more in ("", "--joint_preservation"):
        train(tmp_path / "swapped", flags + f"--blocks_to_swap {len(blocks)} {more}")
        copied.append(per_step("in")[-1] - plain)
        assert_same(tmp_path / "plain", tmp_path / "swapped", 1e-6)
    sizes = [frozen_size(block) for block in blocks]
    ends = sizes[0] + sizes[-1]  # which are there already when a pass turns round
    assert copied == [5 * sum(sizes) - 2 * ends, 3 * sum(sizes) - ends]


def miniature_job(output, flags):
    line = words(output, f"--pretrained_model_name_or_path {DATA / 'flow_base'} --train_batch_size 1 {flags}")
    del line[line.index("--resolution") : line.index("--resolution") + 2]
    line += ["--instance_data_dir", DATA / "large" / "subject", "--resolutions", "16,48", "--center_crop"]
    return run_words(with_last_folders(line))


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--swap_prefetch"])
def test_small_steps_swap_less_within_the_budget_and_the_count_foresees_the_copies(
    more, tmp_path, monkeypatch, capsys
):
    flags = LINEAR + KEEP + SAMPLES + "--output_preservation_interval 2 --max_train_steps 12 --validation_steps 5 "
    flags += "--num_validation_images 1 --validation_width 16 --validation_height 16 "
    miniature_job(tmp_path / "plain", flags)
    release_memory()
    flags += f"--gpu_memory_gb 0.0062 {more}"
    copied, train_step = [], trainer.train_step

    def counted(*given):
        before = METER.copied_in
        metrics = train_step(*given)
        copied.append(METER.copied_in - before)
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "train_step", counted)
        METER.held = METER.highest = 0
        run = miniature_job(tmp_path / "fitted", flags)
    assert METER.highest <= 0.0062 * GIB
    assert_same(tmp_path / "plain", tmp_path / "fitted", 1e-6)
    by_kind = {(kind.largest.view.size[0], kind.preserves): own for kind, own in run.family.memory.by_kind.items()}
    assert by_kind[16, False]["blocks_to_swap"] < by_kind[48, False].get(
        "blocks_to_swap", run.family.memory.chosen.blocks_to_swap
    )
    assert "--quantize int8_weight_only would swap less" in capsys.readouterr().out
    del run
    release_memory()
    METER.held = 0
    with in_place_of_the_loop(
        lambda run, _, signals: job_counts.StepCounts(run, signals).of_all_steps(run)
    ) as results:
        miniature_job(tmp_path / "counted", flags)
    assert results[0]["copied"] == pytest.approx(sum(copied), rel=0.2)


@pytest.mark.slow
def test_the_preset_takes_int8_only_where_main_memory_cannot_hold_the_base(tmp_path, monkeypatch, capsys):
    base = real_shapes.save_sparse_base("flux", tmp_path / "base")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50 * GIB))
    flags = f"--pretrained_model_name_or_path {base} --preset subject --subject_score_model none --mixed_precision "
    assert checked_job(words(tmp_path / "out", flags + "bf16")).args.quantize is None
    job = checked_job(words(tmp_path / "out", flags + "fp16"))  # as on a T4, where every weight would be cast
    say_notes()
    assert (
        job.args.quantize == "int8_weight_only"
        and "to --quantize int8_weight_only, without which" in capsys.readouterr().out
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10 * GIB))
    with pytest.raises(trainer.UserError, match="temporary file of 11 GiB"):
        checked_job(words(tmp_path / "out", flags + "fp16"))


@each(["flux", "klein", "chroma", "flux2"], quick=[])
def test_under_int8_a_large_encoder_is_not_cast_to_fp16(name, tmp_path, monkeypatch):
    flags = f"--pretrained_model_name_or_path {hub_layouts.save(name, tmp_path / 'base')} --resolution 16 " + SAMPLES
    run = train(tmp_path / "out", flags + "--quantize int8_weight_only --mixed_precision fp16 --no_cache_latents")
    assert getattr(run.family.pipe, max(run.family.encoder_names)).dtype == torch.bfloat16
    assert run.family.denoiser.dtype == torch.float16 and len(list(tmp_path.glob("out/samples/*"))) == 4


@pytest.mark.evaluation
def test_the_readmes_job_on_z_image_is_within_its_targets(tmp_path):
    figures = simulated_tables.counted_job(real_shapes.save_sparse_base("z_image", tmp_path), [], peers={})
    job = figures["levelled"]
    assert 50e15 < job["operations"] <= 120e15 and 0 < job["copied"] <= 10 * GIB * job["steps"]
    assert all(0.2 < job[name] / figures["in full"][name] < 0.45 for name in ("steps", "traffic", "launches"))


@pytest.mark.evaluation
def test_the_device_holds_what_a_real_gpu_held():
    with without_values():
        held, peak = memory_check.simulate()
    assert held == pytest.approx(8.9e9, rel=0.02) and 0.9 * 10.7e9 < peak < 10.7e9
