"""Flags, config files, and the mistakes that are found before the model loads."""

import copy
import json
import re
import subprocess
from dataclasses import fields

import flag_reference
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from runs import DATA, PYTHON, ROOT, SCRIPT, checked_job, noted, options, source_of, train, trainer, words

from dreambooth_tools.cli.defaults import warn_of_foreign_flags, with_family_defaults
from dreambooth_tools.cli.flags import LIBRARY_OPTIONS, UNSUPPORTED
from dreambooth_tools.convert.detect import ADVICE
from dreambooth_tools.convert.sd_scripts import TABLE
from dreambooth_tools.models.families.flux import Flux
from dreambooth_tools.models.families.sd3 import StableDiffusion3
from dreambooth_tools.models.families.stable_diffusion import StableDiffusionXL
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.utils.files import to_yaml

REQUIRED = {"pretrained_model_name_or_path": "base", "instance_data_dir": "photos", "instance_prompt": "sks"}


def from_config(folder, text, *flags, name="config.yaml", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return trainer.parse_args(["--config", str(folder / name), *flags])


def with_required(text):
    return yaml.safe_dump(REQUIRED) + text


def test_help_lists_the_common_flags_and_loads_no_model_code():
    result = subprocess.run([*PYTHON, "-X", "importtime", SCRIPT, "--help"], capture_output=True, text=True)
    assert len(result.stdout.splitlines()) < 35 and "--help_all" in result.stdout
    opening = result.stdout.partition("\noptions:")[0]
    assert "accelerate launch" in opening and len(re.findall(r"^  --\w+", opening, re.M)) == 13
    assert set(re.findall(r"--(\w+)", opening)) - {"x", "no_x", "help_all"} <= set(trainer.build_parser().defaults)
    assert not re.search(r"\| +(peft|datasets|matplotlib|diffusers|transformers)\n", result.stderr)


@pytest.mark.oldest
def test_help_all_lists_every_flag_and_help_a_programs_own(monkeypatch, capsys):
    monkeypatch.setattr(trainer, "add_flags", lambda parser: parser.section("Mine")("--my_own", int, 1, "A number."))
    shown = {}
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            trainer.parse_args([flag])
        shown[flag] = set(re.findall(r"--(\w+)", capsys.readouterr().out))
    assert shown["--help_all"] >= set(trainer.build_parser().defaults)
    assert "my_own" in shown["--help"] and "huber_scale" not in shown["--help"]


def test_what_a_package_takes_of_anothers_flags_has_their_names_and_defaults():
    defaults = trainer.build_parser().defaults
    no_flags = {"declines_class_images", "generator_key", "leaves_out_clips"}
    for_side_commands = {"resolution", "seed", "pretrained_model_name_or_path", "output_dir", "report_to"}
    for each in (field for kind in LIBRARY_OPTIONS for field in fields(kind) if field.name not in no_flags):
        assert each.default == defaults[each.name] or each.name in for_side_commands, each.name


def test_nothing_writes_to_the_options_after_the_checks(tmp_path):
    job = checked_job(words(tmp_path))
    with pytest.raises(AttributeError, match="args.rank cannot change .* `before_load`"):
        job.args.rank = 8
    again = copy.deepcopy(job.args)
    again.rank = 8
    assert (job.args.rank, trainer.build_parser().reparse(again).rank) == (4, 8)


def test_the_docs_name_only_flags_that_exist():
    text = "".join(
        path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "CONTRIBUTING.md"]
    )
    programs = [*ROOT.glob("*tools/*.py"), *ROOT.glob("*tools/ui/server.py"), *ROOT.glob("examples/*.py")]
    programs.append(ROOT / "conftest.py")
    tools = "".join(path.read_text() for path in programs)
    launchers = "quiet multi_gpu num_processes num_machines machine_rank main_process_ip main_process_port"
    known = {
        *trainer.build_parser().defaults,
        *re.findall(r'"--(?:no_)?(\w+)', tools),
        *launchers.split(),
        "help",
        "index",  # pip's --index-url
        "huber_c",
        "help_all",
        "family",
        *"nmwhdlsx",
        "g",
        *ADVICE,
        "ci",
        "config_file",
        *(name.removeprefix("no_") for name in TABLE.keys),
    }
    assert {name.removeprefix("no_") for name in re.findall(r"--([a-z]\w*)", text)} - known == set()


def test_the_reference_of_flags_is_current():
    assert flag_reference.FLAGS.read_text() == flag_reference.reference(), "run tools/flag_reference.py"
    assert flag_reference.OTHER_TRAINERS.read_text() == flag_reference.page_of_other_trainers()


def test_each_rule_names_flags_that_exist():
    parser, args = trainer.build_parser(), options()
    for flag in parser.flags.values():
        assert {*" or ".join([*flag.needs, *flag.excludes, "rank"]).split(" or ")} <= parser.defaults.keys()
        assert not any(applies(args) for applies in flag.refused.values())
        assert set(re.findall(r"--(?:no_)?(\w+)", " ".join(flag.idle))) <= parser.defaults.keys()


def test_the_command_line_overrides_the_config(tmp_path):
    text = with_required(
        "learning_rate: 1e-4\nrank: 8\ncenter_crop: true\nvalidation_prompt: [a, b]\nrandom_flip: yes"
    )
    args = from_config(tmp_path, text, "--rank", "2", "--no_center_crop", "--validation_prompt", "c")
    assert (args.learning_rate, args.rank, args.center_crop, args.random_flip) == (1e-4, 2, False, True)
    assert args.validation_prompt == ["c"]


def test_a_second_config_is_laid_over_the_first(tmp_path):
    (tmp_path / "mine.yaml").write_text("rank: 16\nseed: 5")
    first = with_required("rank: 8\nseed: 1\ncenter_crop: true")
    args = from_config(tmp_path, first, "--seed", "7", "--config", str(tmp_path / "mine.yaml"))
    assert (args.center_crop, args.rank, args.seed) == (True, 16, 7)


def test_each_unknown_key_gets_a_line_with_our_flag(tmp_path):
    with pytest.raises(trainer.UserError) as error:
        from_config(tmp_path, with_required("resolution: [512, 768]\nbatch_size: 2\ntrigger_word: a\nnetwork_dim: 8"))
    _, *lines = str(error.value).splitlines()
    ours = ["--resolutions", "--train_batch_size", "--trigger", "--rank"]
    assert [re.findall(r"--\w+", line.removesuffix(" If not, see --help_all."))[-1] for line in lines] == ours


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(tmp_path, encoding):
    text = with_required("\n--Train-Batch-Size: 3\nclass_prompt: no\nOPTIMIZER: Lion\nno_cache_latents: True\n")
    args = from_config(tmp_path, text.replace("\n", "\r\n"), encoding=encoding)
    assert (args.train_batch_size, args.class_prompt, args.optimizer, args.cache_latents) == (3, "no", "lion", False)


def test_json_config(tmp_path):
    values = REQUIRED | {"learning_rate": 1e-5, "center_crop": True, "seed": None, "class_prompt": "🐕"}
    args = from_config(tmp_path, json.dumps(values, indent="\t"), name="config.json")
    assert {key: getattr(args, key) for key in values} == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "lerning_rate. Did you mean --learning_rate"),
        ("rank: 4\nrank: 8", "rank is given twice"),
        ("rank: [1, 2]", "rank is nested"),
        ('class_prompt: "\\ud83d"', "--class_prompt is not valid text"),
        ("rank: 2.5", "--rank: expected a whole number"),
        ("center_crop: maybe", "expected true or false"),
        ("seed: &a [&b [1, 1], *b]\nlora_layers: [*a, *a]", "is nested"),
        ("rank: " + "[" * 5000, "Cannot parse"),
        ("#" * 2**20, "over the limit"),
        ("class_prompt: a: b", "line 4"),
    ],
    ids=range(10),
)
def test_a_bad_config_is_named(tmp_path, text, message):
    with pytest.raises(trainer.UserError, match=message) as error:
        from_config(tmp_path, with_required(text))
    assert "config.yaml" in str(error.value)


texts = st.text(st.characters(codec="utf-8"), max_size=20) | st.sampled_from(["null", "no", "1e-4", "007", "~", "-x"])


@given(
    prompt=texts,
    prompts=st.lists(texts, min_size=1, max_size=3),
    rate=st.floats(1e-12, 10),
    seed=st.integers(0, 2**62),
)
def test_config_round_trip(tmp_path_factory, prompt, prompts, rate, seed):
    flags = [f"--class_prompt={prompt}", f"--learning_rate={rate}", f"--seed={seed}", "--no_cache_latents"]
    args = trainer.parse_args(words("out", "", *flags, *(f"--validation_prompt={text}" for text in prompts)))
    again = from_config(tmp_path_factory.getbasetemp(), to_yaml(args.recorded_options()))
    assert vars(again) == vars(args) | {"config": again.config}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rank 0", "--rank: expected a whole number of 1 or more"),
        ("--rank 1e6", "--rank: .* up to 4,096"),
        ("--resolution 100000", "--resolution: .* up to 8,192"),
        ("--aspect_ratio_buckets 32,100000", "--aspect_ratio_buckets.* up to 8,192"),
        ("--train_batch_size 1e9", "--train_batch_size: .* up to 4,096"),
        ("--repeats 1e9", "--repeats: .* up to 10,000"),
        ("--num_validation_images 1e9", "--num_validation_images: .* up to 1,000"),
        ("--num_class_images 1e9", "--num_class_images: .* up to 100,000"),
        (
            "--validation_sampler ddim --validation_inference_steps 1001",
            "--validation_inference_steps: .* up to 1,000",
        ),
        pytest.param("--instance_prompt caf\udce9", "--instance_prompt is not valid text", id="latin-1"),
        pytest.param("--validation_prompt \ud83d", "--validation_prompt is not valid text", id="half a pair"),
        ("--learning_rate nan", "--learning_rate"),
        ("--lr_scheduler cosin", "--lr_scheduler.*cosine"),
        ("--rnak 4", "Did you mean --rank"),
        ("--instance_prompt a dog", "'dog' belongs to no flag"),
        ("--instance_data_dir nowhere", "--instance_data_dir nowhere is not a folder"),
        (f"--instance_data_dir {DATA / 'base'}", "holds no images"),
        ("--pretrained_model_name_or_path no/such-model", "no/such-model.*HF_TOKEN"),
        ("--resolution 30", "--resolution must be a multiple of 8"),
        ("--with_prior_preservation", "needs --class_data_dir"),
        ("--no_train_unet", "--no_train_unet needs --train_text_encoder"),
        ("--train_text_encoder --pre_compute_text_embeddings", "cannot be used together"),
        ("--use_8bit_adam --optimizer lion", "contradicts"),
        ("--optimizer_args momentum=1", "momentum is not an argument of adamw"),
        ("--optimizer_args lr=1 --learning_rate 1", "also set by its own flag"),
        ("--optimizer_args betas", "not key=value"),
        ("--optimizer_args betas=2,2", "adamw refuses its settings"),
        ("--lr_scheduler piecewise_constant", "--lr_step_rules"),
        ("--aspect_ratio_buckets 32x32", "--aspect_ratio_buckets"),
        ("--validation_prompt 'a --z 512'", "--validation_prompt .*--z is unknown"),
        ("--validation_prompt 'a --s 2 --s 3'", "--s is unknown or repeated"),
        ("--validation_prompt 'a --w 1e9'", "--validation_prompt .* up to 8,192"),
        ("--validation_prompt 'a --h 30'", "the height of 'a' must be multiples of 8"),
        ("--text_encoder_lora_layers fc1", "--text_encoder_lora_layers takes one or more of q_proj"),
        ("--blocks_to_swap 99", "--blocks_to_swap is over the 4 blocks"),
        ("--batch_splits 3", "--batch_splits is over the 2 pictures"),
        ("--gpu_memory_gb 8GB", "--gpu_memory_gb: expected a number above 0, or auto"),
        ("--compile --compile_mode max-autotune --blocks_to_swap 1", "uses CUDA graphs"),
        ("--tokenizer_max_length 226", "--tokenizer_max_length .* 225"),
        ("--lora_layers to_q,to_x", "--lora_layers to_x matches no"),
        ("--validation_prompt a --subject_score_model no/such-model", "--subject_score_model"),
        ("--report_to comet_ml", "pip install comet_ml"),
        ("--report_to tensorbored", "not a tracker"),
        ("--enable_xformers_memory_efficient_attention", "pip install xformers"),
        ("--resume_from_checkpoint checkpoint-9", "checkpoint-9 is not a folder"),
        ("--init_lora nowhere", "--init_lora"),
        ("--bnb_quantization_config_path nowhere.json", "nowhere.json"),
        ("--output_name ../x", "--output_name"),
        (f"--output_dir {SCRIPT}", "--output_dir"),
        (f"--full_finetune --output_dir {DATA / 'base'}", "overwrite its base"),
        *[(f"--{name}", f"--{name}.* not supported") for name in UNSUPPORTED],
    ],
)
def test_mistakes_are_refused_before_the_model_loads(flags, message, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, flags)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--lr_warmup_steps 0 --lr_num_cycles 1", set()),
        ("--lr_warmup_steps 10 --lr_power 2", {"lr_warmup_steps", "lr_power"}),
        ("--lr_warmup_steps 10 --lr_power 2 --lr_scheduler polynomial", set()),
        ("--class_data_dir x --text_encoder_lr 1e-5", {"class_data_dir", "text_encoder_lr"}),
        ("--optimizer lion --adam_epsilon 1e-6 --prodigy_beta3 0.9", {"adam_epsilon", "prodigy_beta3"}),
        ("--timestep_shift 3 --validation_seed 1", {"timestep_shift", "validation_seed"}),
    ],
)
def test_a_flag_that_does_nothing_is_named(flags, idle, capsys):
    changed = trainer.parse_args(words("out", flags)).changed_flags()
    warn_of_foreign_flags(changed, source_of(options(flags)))
    options(flags).warn_of_idle_flags(changed)
    assert set(re.findall(r"--(\w+) has no effect", capsys.readouterr().out)) == idle
    assert set(re.findall(r"ignored: --(\w+)", noted())) == idle  # for the model card


def test_defaults_that_follow_the_family(capsys, tiny_model):
    given = REQUIRED | {"rank": 16, "pretrained_model_name_or_path": tiny_model("flux")}
    args = trainer.parse_args([f"--{key}={value}" for key, value in given.items()])
    sdxl, sd3, flux = (
        with_family_defaults(args, source_of(args, family)) for family in (StableDiffusionXL, StableDiffusion3, Flux)
    )
    assert (sdxl.resolution, sd3.resolution, flux.lora_alpha) == (1024, 512, 16)
    assert (sd3.weighting_scheme, sd3.precondition_outputs) == ("logit_normal", True)
    assert (flux.weighting_scheme, flux.precondition_outputs) == ("none", False)
    assert Plan.of(flux, 5, 1).steps == 500
    Flux.check_options(args, source_of(args))
    assert "--lora_alpha 4" in capsys.readouterr().out
