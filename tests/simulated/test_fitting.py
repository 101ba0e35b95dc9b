"""Fitting a GPU, as the simulated device sees it. Run with: pytest --simulated tests/simulated"""

import re

import numpy as np
import pytest
import real_shapes
import simulated_tables
import tiny
import torch
import torch.distributed
from counts import Work
from runs import (
    DATA,
    FULL_GPU,
    LINEAR,
    SAMPLES,
    assert_same,
    each,
    evaluation,
    lora,
    metrics,
    pairs,
    prior,
    replace_everywhere,
    snapshot,
    train,
    trainer,
    watch_gradients,
)
from simulated_device import METER, without_values
from torch.testing._internal.distributed.fake_pg import FakeStore

from dreambooth_tools import compare, evaluate
from dreambooth_tools.cache.encoded import Cache
from dreambooth_tools.memory.checkpointing import repeated_blocks
from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.utils.devices import release_memory
from dreambooth_tools.utils.process import repeatable

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
GIB = 2**30
TRANSFORMERS = ["sd3", "flux", "z_image", "qwen_image", "klein", "flux2", "chroma", "krea2"]


def frozen(blocks):
    return [weight for block in blocks for weight in block.parameters() if not weight.requires_grad]


def same_pictures(first, second):
    pictures = [[path.read_bytes() for path in sorted(folder.glob("samples/*"))] for folder in (first, second)]
    return pictures[0] and pictures[0] == pictures[1]


@pytest.fixture
def highest(monkeypatch):
    """Run with some flags, and give the most that the device held at any moment."""

    def measure(output, flags):
        release_memory()
        METER.held = METER.highest = 0
        train(output, flags)
        return METER.highest

    return measure


@each([*TRANSFORMERS, "sdxl"], quick=["qwen_image"])
def test_swapped_blocks_come_in_twice_a_step_never_go_back_and_change_no_bit(name, tiny_model, per_step, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --mixed_precision bf16 "
    flags += "--final_validation_prompt a --num_validation_images 1 --validation_inference_steps 2 "
    run = train(tmp_path / "a", flags)
    (plain_in,), (plain_out,), blocks = per_step("in"), per_step("out"), repeated_blocks(run.family.denoiser)
    run = train(tmp_path / "b", flags + f"--blocks_to_swap {len(blocks)}")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert same_pictures(tmp_path / "a", tmp_path / "b")
    sizes = [sum(weight.nbytes for weight in frozen([block])) for block in repeated_blocks(run.family.denoiser)]
    inner = repeated_blocks(run.family.denoiser)[1:-1]
    once = sum(block.get_submodule(layer).weight.nbytes for block in inner for layer in run.family.modulation[:2])
    assert per_step("in")[-1] - plain_in == 2 * sum(sizes) - sizes[0] - sizes[-1] - once  # the ends are there already
    assert per_step("out")[-1] == plain_out
    assert per_step("reads")[-1] == 1 or name == "flux"
    assert sum(not frozen([block])[0].is_cpu for block in repeated_blocks(run.family.denoiser)) == 1
    assert {weight.device.type for weight in run.weights.parameters.values()} == {"sim"}


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("more", ["--quantize 4bit", "--quantize 4bit --swap_prefetch --offload", "--use_dora"])
def test_swapping_with_other_features(more, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --train_text_encoder "
    flags += SAMPLES + "--num_validation_images 1 "
    train(tmp_path / "a", flags + more.replace("--swap_prefetch", "") + prior(tmp_path / "class-a", 1))
    train(tmp_path / "b", flags + more + prior(tmp_path / "class-b", 1) + "--blocks_to_swap 3")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-7)


@each([*TRANSFORMERS, "sdxl"], quick=["z_image"])
def test_swapped_4bit_blocks_train_every_adapter_as_the_others_do(name, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --quantize 4bit " + LINEAR
    blocks = repeated_blocks(train(tmp_path / "a", flags).family.denoiser)
    train(tmp_path / "b", flags + f"--blocks_to_swap {len(blocks)}")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-7)


def test_prefetching_copies_no_block_in_vain(tiny_model, per_step, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('z_image')} --max_train_steps 3 --blocks_to_swap 4 "
    train(tmp_path / "a", flags)
    plain = per_step("in")[-1]
    train(tmp_path / "b", flags + "--swap_prefetch")
    assert per_step("in")[-1] == plain
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.evaluation
def test_prefetching_pins_two_buffers_and_not_the_model(tmp_path, monkeypatch):
    pinned, before = [], METER.pinned
    monkeypatch.setattr(trainer, "after_step", lambda *_: pinned.append(METER.pinned - before))
    flags = (
        f"--pretrained_model_name_or_path {real_shapes.save_sparse_base('sdxl', tmp_path / 'base')} --resolution 64 "
    )
    with without_values():
        run = train(tmp_path, flags + "--mixed_precision fp16 --blocks_to_swap 70 --swap_prefetch --max_train_steps 1")
    sizes = [sum(weight.nbytes for weight in frozen([block])) for block in repeated_blocks(run.family.denoiser)]
    assert 2 * max(sizes) <= pinned[0] <= 4 * max(sizes) < sum(sizes) / 10


@pytest.mark.oldest
def test_ddp_takes_swapped_blocks(tiny_model, tmp_path, monkeypatch):
    def wrap(run):
        """As accelerate does on several GPUs. The fake group sends nothing, which tests on the CPU's gloo cover."""
        torch.distributed.init_process_group("cpu:fake,sim:fake", rank=0, world_size=2, store=FakeStore())
        assert {weight.device.type for weight in run.model.parameters()} == {"cpu", "sim"}
        try:
            wrapped.append(torch.nn.parallel.DistributedDataParallel(run.model, device_ids=[0]).device_type)
        finally:
            torch.distributed.destroy_process_group()

    wrapped = []
    monkeypatch.setattr(trainer, "before_training", wrap)
    train(tmp_path, f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --blocks_to_swap 2")
    assert wrapped == ["sim"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("words", FULL_GPU)
def test_the_fitting_takes_any_librarys_word_for_a_full_gpu(words, tmp_path):
    def fail_on_a_batch(module, given):
        if type(module).__name__ == "UNet2DConditionModel" and len(given[0]) > 1:
            raise RuntimeError(words)

    with torch.nn.modules.module.register_module_forward_pre_hook(fail_on_a_batch):
        assert (
            train(
                tmp_path, "--gpu_memory_gb auto --resolution 16 --max_train_steps 1"
            ).family.memory.chosen.batch_splits
            == 2
        )


@each(["flux", "klein", "qwen_image"], quick=["klein"])
def test_a_swapped_encoder_has_one_layer_on_the_device(name, tiny_model, tmp_path, monkeypatch):
    flags, seen = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --max_train_steps 1 ", []
    train(tmp_path / "a", flags)
    keep = Cache.keep

    def look(cache, key, entry):
        if isinstance(key, str):
            layers = repeated_blocks(cache.family.pipe.text_encoder)
            seen.append((len(layers) > 2, sum(not frozen([layer])[0].is_cpu for layer in layers)))
        return keep(cache, key, entry)

    monkeypatch.setattr(Cache, "keep", look)
    train(tmp_path / "b", flags + "--swap_text_encoders")
    assert set(seen) == {(True, 1)}
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_each_memory_option_lowers_the_peak_of_a_step_and_keeps_the_result(tmp_path, monkeypatch):
    peaks = []
    monkeypatch.setattr(trainer, "before_training", lambda _: METER.reset())
    monkeypatch.setattr(trainer, "after_step", lambda *_: peaks.append(METER.peak))
    flags = LINEAR + prior(tmp_path / "class", 1) + "--max_train_steps 1 --train_batch_size 3 "
    half, whole = "--gradient_checkpointing --gradient_checkpointing_share 0.5 ", "--gradient_checkpointing "
    for number, saving in enumerate(["", half, whole, whole + "--batch_splits 4"]):
        train(tmp_path / str(number), flags + saving)
        release_memory()
        assert_same(tmp_path / "0", tmp_path / str(number), 1e-7)
        first, last = (metrics(tmp_path / str(each))[0] | {"seconds": 0} for each in (0, number))
        assert last == pytest.approx(first, rel=1e-4)
    assert all(later < 0.97 * earlier for earlier, later in zip(peaks, peaks[1:], strict=False))


@pytest.mark.slow
def test_a_budget_is_kept_with_no_more_options_than_it_needs(highest, tmp_path, capsys):
    flags = LINEAR + SAMPLES + "--train_batch_size 4 --max_train_steps 1 --train_text_encoder --center_crop "
    plain = highest(tmp_path / "plain", flags)
    with pytest.raises(
        trainer.UserError, match="with every memory option this run needs .* --mixed_precision"
    ) as error:
        train(tmp_path / "none", flags + "--gpu_memory_gb 0.001")
    least, chosen = float(re.search(r"needs (\S+) GiB", str(error.value))[1]), []
    for number, budget in enumerate([1.2 * plain / GIB, 0.92 * plain / GIB, least]):
        capsys.readouterr()
        assert highest(tmp_path / str(number), flags + f"--gpu_memory_gb {budget}") <= budget * GIB
        chosen.append(re.search("fitted into .* with: (.*)", capsys.readouterr().out)[1])
        assert_same(tmp_path / "plain", tmp_path / str(number), 1e-6 if number else 0)
    assert chosen[0] == "no memory options" and METER.allowed == 1
    assert re.fullmatch(r"--gradient_checkpointing --gradient_checkpointing_share 0\.\d", chosen[1])
    assert "--batch_splits" in chosen[2] and "--blocks_to_swap" in chosen[2]
    assert highest(tmp_path / "again", flags + chosen[2]) <= least * GIB  # as printed, they are flags that do it


@pytest.mark.slow
def test_auto_takes_what_the_gpu_has_free_and_the_run_is_held_to_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(METER, "capacity", 30e6)
    flags = "--train_batch_size 16 --max_train_steps 1 --center_crop " + prior(tmp_path / "class", 16)
    flags += "--sample_batch_size 16 "
    assert train(tmp_path / "a", flags + "--gpu_memory_gb auto").progress.step == 1
    assert "ran out of memory" not in capsys.readouterr().out
    train(tmp_path / "b", flags)
    assert "ran out of memory" in capsys.readouterr().out
    monkeypatch.setattr(METER, "capacity", 1e9)
    monkeypatch.setattr(trainer, "after_step", lambda *_: torch.empty(2**24, device="sim"))
    with pytest.raises(torch.OutOfMemoryError):
        train(tmp_path / "c", "--gpu_memory_gb 0.05")


@pytest.mark.slow
def test_a_fitted_run_resumes_on_another_gpu_and_samples_alike(tmp_path):
    flags = LINEAR + SAMPLES + "--resolution 16 --mixed_precision fp16 --lora_dropout 0.1 --ema_decay 0.5 "
    flags += "--resume_from_checkpoint latest --no_cache_latents "
    train(tmp_path / "a", flags + "--max_train_steps 3")
    train(tmp_path / "b", flags + "--gpu_memory_gb 0.006")
    train(tmp_path / "b", flags + "--max_train_steps 3 --gpu_memory_gb 1")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_a_dry_run_tells_the_peaks_of_the_real_one_and_touches_nothing(highest, tmp_path, capsys, monkeypatch):
    flags = SAMPLES + "--train_batch_size 4 --center_crop "
    real = highest(tmp_path, flags + prior(tmp_path / "class", 1))
    before = snapshot(tmp_path)
    replace_everywhere(monkeypatch, "GIB", 2**20)  # so that it prints MiB
    train(tmp_path, flags + prior(tmp_path / "new", 1) + "--dry_run --max_train_steps 1000 --report_to tensorboard")
    output = capsys.readouterr().out
    peaks = {name: float(size) for name, size in re.findall(r"^([a-z ]+?) +(\d+\.\d+) +\d+\.\d+$", output, re.M)}
    assert set(peaks) == {"loading", "class images", "encoding prompts", "encoding pictures", "sampling", "a step"}
    assert max(peaks.values()) == pytest.approx(real / 2**20, rel=0.03)
    assert re.search(r"A step takes \S+ s, so 1000 steps take about \d+:\d\d:\d\d", output)
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()


@each(tiny.PIPELINES, quick=["sd", "flux"])
def test_the_tuned_paths_give_the_plain_gradients_in_fewer_kernels(name, tiny_model, tmp_path, monkeypatch):
    gradients, kernels, train_step = watch_gradients(monkeypatch), [], trainer.train_step

    def randomise(run):  # or A would have no gradient
        for weight in run.weights.parameters.values():
            weight.data.copy_(torch.randn(weight.shape, generator=torch.manual_seed(0)) / 10)

    def counted(*given):
        with Work() as work:
            metrics = train_step(*given)
        kernels.append(work.kernels.total())
        return metrics

    monkeypatch.setattr(trainer, "before_training", randomise)
    monkeypatch.setattr(trainer, "train_step", counted)
    monkeypatch.setattr(JointOptimizer, "step", lambda _: None)  # its kernels are the same both ways
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --mixed_precision fp16 "
    for more in ("", "--no_tuned_layers"):
        run = train(tmp_path, flags + f"--max_train_steps 1 --lora_alpha 2 {more}")
    rounding = 0.01 if run.family.works_in_fp16 else 0.04  # the others train in bf16, which has three bits fewer
    assert (gradients[0] - gradients[1]).norm() < rounding * gradients[1].norm() and kernels[0] < 0.9 * kernels[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.EDITORS)
def test_an_edit_swaps_and_fits_like_the_rest(name, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --learning_rate 1e-2 " + SAMPLES
    flags += pairs(DATA / "subject/0.png") + "--preset subject --mixed_precision fp16 --validation_steps 9 "
    train(tmp_path / "a", flags)
    train(tmp_path / "b", flags + "--blocks_to_swap 2 --offload --no_cache_latents")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert same_pictures(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_preservation_and_a_training_adapter_swap_and_fit_like_the_rest(highest, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('z_image')} --mixed_precision bf16 --learning_rate 1e-2 "
    plain = highest(tmp_path / "helper", flags + "--gradient_checkpointing")
    flags += f"--class_prompt ball --output_preservation_weight 1 --training_adapter {tmp_path / 'helper'} "
    assert highest(tmp_path / "a", flags + "--gradient_checkpointing") < 1.1 * plain
    train(tmp_path / "b", flags + "--blocks_to_swap 4 --swap_prefetch")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_a_comparison_fits_a_gpu_that_the_base_does_not(tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --learning_rate 1e-2 " + SAMPLES
    train(
        tmp_path / "run",
        flags + "--train_text_encoder --trigger sks --max_sequence_length 16 --cache_dir " + str(tmp_path / "empty"),
    )
    peaks, pictures = [], []
    for _ in range(2):
        release_memory()
        METER.held = METER.highest = 0
        budget = 0.9 * peaks[0] / GIB if peaks else 1
        options = compare.parse_args([str(tmp_path / "run"), "--gpu_memory_gb", str(budget)])
        cells = repeatable(compare.main)(options)
        peaks.append(METER.highest)
        pictures.append(np.stack([np.asarray(image, float) for cell in cells for image in cell.images]))
    assert peaks[1] <= 0.9 * peaks[0] and np.abs(pictures[0] - pictures[1]).max() <= 1


@pytest.mark.slow
def test_an_evaluation_fits_a_gpu_that_the_base_does_not(tmp_path):
    train(tmp_path, "--resolution 16 --learning_rate 1e-2")
    peaks, pictures = [], []
    for _ in range(2):
        release_memory()
        METER.held = METER.highest = 0
        budget = 0.9 * peaks[0] / GIB if peaks else 1
        flags = (
            f"--steps 2 --images_per_prompt 3 --validation_height 32 --validation_width 32 --gpu_memory_gb {budget}"
        )
        given, job = evaluation(DATA / "base", tmp_path, flags)
        job.start()
        pictures.append(np.asarray(repeatable(evaluate.generate_pictures)(["a"], given, job), float))
        peaks.append(METER.highest)
    assert peaks[1] <= 0.9 * peaks[0] and np.abs(pictures[0] - pictures[1]).max() <= 1


def test_qwen_masks_only_a_batch_that_has_padding(tiny_model, tmp_path):
    masks = []

    def look(module, _, given, __):
        if type(module).__name__ == "QwenImageTransformer2DModel":
            masks.append(given["encoder_hidden_states_mask"])

    flags = f"--pretrained_model_name_or_path {tiny_model('qwen_image')} --resolution 16 --max_train_steps 1 "
    with torch.nn.modules.module.register_module_forward_hook(look, with_kwargs=True):
        train(tmp_path, flags + f"--instance_data_dir {DATA / 'masks'}")
        train(tmp_path, flags + "--train_batch_size 5")
    assert masks[0] is None and not masks[1].all()


# At real sizes, without values


@pytest.mark.evaluation
@pytest.mark.parametrize(
    ("name", "more"),
    [("z_image", "--gpu_memory_gb 7"), ("flux2", "--gpu_memory_gb 15"), ("flux", "--quantize 4bit --gpu_memory_gb 7")],
)
def test_a_real_size_fits_a_small_gpu_in_every_phase(name, more, tmp_path, monkeypatch):
    monkeypatch.setattr(METER, "capacity", float(more.split()[-1]) / 0.97 * GIB)
    flags = f"--pretrained_model_name_or_path {real_shapes.save_sparse_base(name, tmp_path / 'base')} {more} "
    flags += f"--resolution 1024 --train_batch_size 1 --rank 16 --lora_layers {simulated_tables.LAYERS[name]} "
    flags += "--mixed_precision bf16 --max_train_steps 1 --final_validation_prompt a --validation_inference_steps 1"
    with without_values():
        run = train(tmp_path / "out", flags + " --num_validation_images 1")
    assert 0 < run.family.memory.chosen.blocks_to_swap < len(repeated_blocks(run.family.denoiser))
    assert len(list(tmp_path.glob("out/samples/*"))) == 1 and lora(tmp_path / "out")


@pytest.mark.evaluation
def test_the_preset_fits_sdxl_into_a_mac_of_16_gb(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(METER, "is_a_mac", True)
    monkeypatch.setattr(METER, "capacity", 2 / 3 * 16 * GIB)  # what macOS recommends there
    monkeypatch.setattr(METER, "allowed", 1.7)  # and what torch allows of that
    peaks = []
    monkeypatch.setattr(trainer, "before_training", lambda _: METER.reset())
    monkeypatch.setattr(trainer, "after_step", lambda *_: peaks.append(METER.peak))
    flags = (
        f"--pretrained_model_name_or_path {real_shapes.save_sparse_base('sdxl', tmp_path / 'base')} --preset subject "
    )
    flags += "--resolution 1024 --train_batch_size 1 --max_train_steps 1 --num_validation_images 1 --center_crop "
    flags += "--mixed_precision fp16 "  # the files' own, so that no 7 GiB of zeros are cast
    with without_values():
        run = train(tmp_path / "out", flags + "--validation_prompt a --validation_inference_steps 1")
    assert run.family.memory.chosen.gradient_checkpointing and peaks[0] < METER.capacity and METER.allowed == 1.7


@pytest.mark.evaluation
def test_the_benchmark_counts_a_step_of_sd15_within_its_target(capsys):
    simulated_tables.print_counts(["sd15"], DATA / "masks", {}, [])
    kernels, traffic = re.search(r"\| this trainer \| (\S+) \| (\S+) \| 1 \|", capsys.readouterr().out).groups()
    assert 1000 < int(kernels.replace(",", "")) < 0.75 * 2909 and float(traffic) < 0.65 * 17.2


@pytest.mark.parametrize(
    "flags", ["", "--blocks_to_swap 1 --swap_prefetch", "--quantize int8 --offload", "--gpu_memory_gb 1"]
)
def test_only_one_of_wans_experts_is_on_the_device_at_a_time(flags, tiny_model, tmp_path, monkeypatch):
    seen = []

    def watch(run):
        experts = run.family.denoisers

        def look(*_):
            frozen = [[weight for weight in each.parameters() if not weight.requires_grad] for each in experts]
            seen.append(tuple(any(not weight.is_cpu for weight in weights) for weights in frozen))

        for expert in experts:
            expert.blocks[-1].ffn.register_forward_hook(look)

    common = f"--pretrained_model_name_or_path {tiny_model('wan22')} --resolution 16 --max_train_steps 4 " + SAMPLES
    common += "--expert_steps 1 --validation_frames 5 --validation_inference_steps 4 --mixed_precision bf16 "
    plain = train(tmp_path / "plain", common + "--quantize int8" * ("int8" in flags))
    monkeypatch.setattr(trainer, "before_training", watch)
    run = train(tmp_path / "run", common + flags)
    assert set(seen) == {(True, False), (False, True)}
    assert_same(run.folder, plain.folder)
    assert len(list(tmp_path.glob("run/samples/*-clip.webp"))) == 1
