"""sd-scripts' configs and commands give the runs of their twins in our own flags."""

import copy
import json
import shlex
import shutil

import pytest
import torch
import yaml
from runs import DATA, KOHYA, SAMPLES, assert_same, checked_job, run_words, source_of, train, trainer, words
from safetensors.torch import save_file

from dreambooth_tools.convert import ai_toolkit, sd_scripts
from dreambooth_tools.training.trackers import hyperparameters

pytestmark = pytest.mark.usefixtures("no_plot")
MAIN = """
[model]
pretrained_model_name_or_path = "base"
clip_skip = 2
vae = ""
[data]
dataset_config = "dataset.toml"
flip_aug = false
cache_latents = true
[network]
network_module = "networks.lora"
network_dim = 8
network_args = []
[training]
learning_rate = 1e-3
unet_lr = 2e-3
lr_scheduler = "cosine"
lr_warmup_steps = 0.4
max_train_steps = 3
min_snr_gamma = 5
multires_noise_discount = 0.3
seed = 0
epoch = 10
output_dir = "theirs"
"""
DATASET = """
[general]
caption_extension = ".txt"
shuffle_caption = true
keep_tokens = 2
flip_aug = true
[[datasets]]
resolution = [32, 32]
batch_size = 2
keep_tokens = 1
  [[datasets.subsets]]
  image_dir = "ball"
  class_tokens = "sks ball"
  num_repeats = 2
  [[datasets.subsets]]
  image_dir = "dot"
  class_tokens = "zwx ball"
"""
TWIN = """--pretrained_model_name_or_path base --concepts_list subjects.json --output_dir ours --seed 0 --resolution 32
--train_batch_size 2 --shuffle_caption --keep_tokens 1 --random_flip --center_crop --clip_skip 1 --rank 8
--lora_alpha 1 --learning_rate 2e-3 --train_text_encoder --text_encoder_lr 1e-3 --lr_scheduler cosine
--lr_warmup_steps 1 --max_train_steps 3 --snr_gamma 5 --no_prepend_trigger --tokenizer_max_length 77 --report_to none
--lora_layers to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2,proj_in,proj_out
--text_encoder_lora_layers q_proj,k_proj,v_proj,out_proj,fc1,fc2"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "base", "base")
    shutil.copytree(DATA / "subject", "ball")
    shutil.copytree(DATA / "second_subject", "dot", ignore=shutil.ignore_patterns("*.txt"))
    (tmp_path / "ball" / "0.txt").write_text("a ball, red, round, wet")
    (tmp_path / "x.toml").write_text(MAIN)
    (tmp_path / "dataset.toml").write_text(DATASET)
    subjects = [{"instance_prompt": "sks ball", "instance_data_dir": "ball", "repeats": 2}]
    subjects += [{"instance_prompt": "zwx ball", "instance_data_dir": "dot"}]
    (tmp_path / "subjects.json").write_text(json.dumps(subjects))
    return tmp_path


def parsed(project, keys, flags="", base="base", module="networks.lora"):
    """The options of a small TOML with these further lines."""
    keys += f"\nnetwork_module = '{module}'" if module else ""
    (project / "y.toml").write_text(f"pretrained_model_name_or_path = '{base}'\ntrain_data_dir = 'img'\n{keys}")
    return trainer.parse_args(["--config", "y.toml", *shlex.split(flags)])


@pytest.mark.slow
def test_a_toml_and_its_data_set_train_as_their_twin_and_leave_a_config_of_ours(project, capsys):
    run_words(["--config", "x.toml", "--report_to", "none"])
    printed = capsys.readouterr().out
    assert "--config x.toml is for sd-scripts, and here means:" in printed and "  lora_alpha: 1.0" in printed
    assert "does not know them: epoch" in printed and "has no effect" not in printed
    run_words(TWIN.split())
    assert_same("theirs", "ours")
    (project / "x.toml").unlink()
    (project / "dataset.toml").unlink()
    assert "network_dim" not in yaml.safe_load((project / "theirs" / "config.yaml").read_text())
    run_words(["--config", "theirs/config.yaml", "--output_dir", "again"])
    assert_same("theirs", "again")


def test_a_pasted_command_is_its_toml(project):
    pasted = """--pretrained_model_name_or_path=base --dataset_config dataset.toml --network_module networks.lora
    --network_dim 8 --learning_rate 1e-3 --unet_lr 2e-3 --lr_scheduler cosine --lr_warmup_steps 0.4 --xformers
    --max_train_steps 3 --min_snr_gamma 5 --seed 0 --output_dir theirs --a1111_clip_skip 2
    --save_model_as safetensors"""
    of_the_file = vars(trainer.parse_args(["--config_file", "x"])) | {"config": None}
    assert vars(trainer.parse_args(pasted.split())) == of_the_file
    assert "network_dim" not in trainer.build_parser().format_help()


def test_their_flags_among_ours_change_nothing_else():
    theirs = "--network_dim 8 --network_alpha 2 --flip_aug --optimizer_type Lion --save_precision float --sdpa"
    ours = "--rank 8 --lora_alpha 2 --random_flip --optimizer lion"
    assert vars(trainer.parse_args(words("out", theirs))) == vars(trainer.parse_args(words("out", ours)))
    with pytest.raises(trainer.UserError, match="--network_dim contradicts --rank"):
        trainer.parse_args(words("out", "--network_dim 8 --rank 4"))


def test_clip_skip_is_ours_on_the_command_line_and_ambiguous_among_their_flags(tmp_path, capsys):
    train(tmp_path, "--clip_skip 1")
    assert "it is 2 in sd-scripts and A1111" in capsys.readouterr().out
    with pytest.raises(trainer.UserError, match="--clip_skip is ambiguous .* Write --a1111_clip_skip"):
        trainer.parse_args(words("out", "--clip_skip 2 --network_dim 8"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("clip_skip = 1\nmax_token_length = 75", {"clip_skip": None, "tokenizer_max_length": 77}),
        ("max_token_length = 255", {"tokenizer_max_length": 225, "max_train_steps": 1600, "learning_rate": 2e-6}),
        ("max_train_epochs = 3\nmax_train_steps = 9", {"num_train_epochs": 3, "max_train_steps": None}),
        ("text_encoder_lr = 0.0\nnetwork_alpha = 0", {"train_text_encoder": False, "lora_alpha": None}),
        ("network_train_text_encoder_only = true", {"train_text_encoder": True, "train_unet": False}),
        ("resolution = '64,32'", {"aspect_ratio_buckets": "32,64"}),
        ("resolution = '64,16'\nenable_bucket = true", {"resolution": 32, "use_aspect_ratio_buckets": True}),
        ("optimizer_args = ['weight_decay=0.1', 'betas=0.9,0.99']", {"adam_weight_decay": 0.1}),
        ("optimizer_type = 'AdamWScheduleFree'", {"optimizer": "schedulefree.AdamWScheduleFree"}),
        ("optimizer_type = 'Adafactor'\nlr_scheduler = 'adafactor'\nunet_lr = 1", {"learning_rate": None}),
        (
            "network_args = ['conv_dim=2', 'loraplus_lr_ratio=4']",
            {"conv_rank": 2, "conv_alpha": 1, "lora_plus_ratio": 4},
        ),
        ("network_args = ['up_lr_weight=1,1', 'rank_dropout=0', 'algo=locon']\ncolor_aug = false", {"rank": 4}),
        ("loss_type = 'huber'\nhuber_c = 0.2\nmin_timestep = 9", {"huber_threshold": 0.2, "min_timestep": 9}),
        (
            "huber_c = 0.2\nguidance_scale = 1\nlr_scheduler_num_cycles = 3",
            {"huber_threshold": 0.1, "lr_num_cycles": 1},
        ),
        ("network_args = ['loraplus_unet_lr_ratio=4']", {"lora_plus_ratio": 4, "text_encoder_lora_plus_ratio": 1}),
        ("network_args = ['dora_wd=True', 'algo=lokr', 'dropout=0.1']", {"use_dora": False, "lora_dropout": 0}),
        ("optimizer_type = 'LoraEasyCustomOptimizer.came.CAME'", {"optimizer": "came"}),
        (
            "conditioning_data_dir = 'masks'\nae = 'ae.sft'",
            {"mask_dir": None, "pretrained_vae_model_name_or_path": None},
        ),
        ("network_weights = 'old.safetensors'\nnetwork_dim = 8", {"rank": 8, "init_lora": "old.safetensors"}),
        ("sample_prompts = 'absent.txt'\nsample_every_n_steps = 0", {"validation_prompt": None}),
    ],
)
def test_a_key_keeps_its_meaning(keys, expected, project):
    args = parsed(project, keys)
    assert {name: getattr(args, name) for name in expected} == expected


def test_a_key_means_what_it_does_on_that_family(project, tiny_model):
    args = parsed(project, "clip_skip = 2\nlearning_rate = 1e-3", base=tiny_model("sdxl"))
    assert (args.clip_skip, args.text_encoder_lr_scale, args.adam_weight_decay_text_encoder) == (None, 1, 0.01)
    keys = "timestep_sampling = 'shift'\ndiscrete_flow_shift = 3.1\nmin_snr_gamma = 5\nresolution = 32\n"
    args = parsed(project, keys + "network_args = ['train_blocks=single']", base=tiny_model("flux"))
    assert (args.weighting_scheme, args.timestep_shift, args.snr_gamma) == ("logit_normal", 3.1, None)
    shutil.copytree("ball", "img/1_sks ball")
    run = run_words(["--config", "y.toml", "--max_train_steps", 1])
    layers = {name.partition(".lora_")[0] for name in run.weights.parameters if name.startswith("transformer.")}
    expected = {"attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "proj_out", "norm.linear"}
    assert {layer.split(".", 3)[3] for layer in layers} == expected and all("single" in layer for layer in layers)


def test_the_command_line_overrides_the_file(project):
    keys = "max_train_epochs = 3\nresolution = '64,32'\nunet_lr = 1e-3\nnetwork_dim = 8"
    args = parsed(project, keys, "--max_train_steps 2 --resolution 16 --learning_rate 0.5 --network_dim 2")
    assert (args.num_train_epochs, args.aspect_ratio_buckets, args.learning_rate, args.rank) == (None, None, 0.5, 2)


def test_all_that_cannot_be_honoured_is_named_at_once(project):
    keys = "color_aug = true\nnetwork_args = ['algo=loha', 'block_dims=1,2']\nnetwork_dim = 'big'\nvae = [1, 2]"
    with pytest.raises(trainer.UserError) as error:
        parsed(project, keys, "--lerning_rate 1 --polish --rank 0 --do_edm_style_training", module="lycoris.kohya")
    names = ["color_aug", "algo loha", "block_dims", "network_dim", "vae", "Did you mean --learning_rate?"]
    names += ["--polish", "--rank", "--do_edm_style_training"]
    assert [name for name in names if name not in str(error.value)] == []
    _, first, *others, last = str(error.value).splitlines()
    assert "algo loha" in first and len(others) == len(names) - 1


def test_folders_that_disagree_are_refused_and_a_token_is_never_printed(project, capsys):
    (project / "dataset.toml").write_text(DATASET + "flip_aug = false")
    with pytest.raises(trainer.UserError, match="flip_aug cannot be honoured: it holds for all the folders"):
        trainer.parse_args(["--config", "x.toml"])
    args = parsed(project, "huggingface_repo_id = 'a/b'\nhuggingface_token = 'SECRET'\nwandb_api_key = 'SECRET'")
    assert (args.hub_token, args.hub_public) == ("SECRET", False) and "SECRET" not in capsys.readouterr().out


def test_class_images_are_used_as_they_are_and_captions_come_from_the_json(project):
    (project / "dataset.toml").write_text(DATASET.replace('"zwx ball"', '"ball"\nis_reg = true'))
    job = checked_job(["--config", "x.toml"])
    assert (len(job.photos), len(job.data.class_photos), job.plan.steps_per_epoch) == (5, 5, 10)
    (project / "meta.json").write_text(json.dumps({f"C:\\old\\{n}.png": {"tags": f"dot, {n}"} for n in range(5)}))
    (project / "y.toml").write_text("train_data_dir = 'dot'\nin_json = 'meta.json'\nresolution = 32\nnetwork_dim = 4")
    job = checked_job(["--config", "y.toml", "--pretrained_model_name_or_path", "base"])
    assert [photo.caption for photo in job.photos] == [f"dot, {n}" for n in range(5)]


def test_a_list_of_subjects_in_the_options_shows_trackers_no_path(project):
    (project / "dataset.toml").write_text(DATASET.replace('"ball"', f"'{project / 'ball'}'"))
    args = trainer.parse_args(["--config", "x.toml", "--validation_prompt", f"a --ci {project}/a.png --s 2"])
    assert str(project) not in str(hyperparameters(args))


def test_a_file_of_prompts_gives_the_samples_of_one_flag_for_each(tiny_model, tmp_path):
    (tmp_path / "p.txt").write_text("# a comment\na ball --w 20 --h 32 --d 1 --g 2 --s 2 --ss euler\n\nsnow --g 9\n")
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --max_train_steps 1 "
    flags += SAMPLES.partition("ball'")[2]
    train(tmp_path / "a", flags + f"--sample_prompts {tmp_path / 'p.txt'}")
    prompts = "--validation_prompt 'a ball --w 16 --h 32 --d 1 --l 2 --s 2' --validation_prompt 'snow --l 9'"
    train(tmp_path / "b", flags + prompts)
    first, second = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{run}/samples/*"))] for run in "ab")
    assert first == second and len(first) == 8
    with pytest.raises(trainer.UserError, match="Give a file of prompts to --sample_prompts"):
        train(tmp_path / "c", f"--validation_prompt {tmp_path / 'p.txt'}")


def test_a_toml_of_our_own_flags_is_ours(project):
    assert parsed(project, "rank = 8\nclip_skip = 1\nrandom_flip = true", module=None).clip_skip == 1


@pytest.mark.parametrize("table", [sd_scripts.TABLE, ai_toolkit.TABLE], ids=lambda table: table.trainer)
def test_a_table_names_flags_that_exist_and_each_key_once(table):
    assert set(table.renamed.values()) <= trainer.build_parser().flags.keys()
    keys = [*table.renamed, *table.needless, *table.different, *table.refused]
    keys += [key for rule in table.rules for key in rule.keys]
    assert [key for key in table.keys if keys.count(key) > 1] == []


@pytest.mark.parametrize("flag", ["--config", "--concepts_list", "--dataset_config"])
def test_a_data_sets_file_alone_brings_none_of_that_trainers_defaults(flag, project):
    args = trainer.parse_args([flag, "dataset.toml", "--pretrained_model_name_or_path", "base"])
    assert (args.learning_rate, args.lora_alpha, args.train_batch_size, args.keep_tokens) == (None, None, 2, 1)
    assert [entry["instance_data_dir"] for entry in json.loads(args.concepts_list)] == ["ball", "dot"]


def test_a_programs_own_flag_comes_before_theirs_of_that_name(monkeypatch):
    monkeypatch.setattr(trainer, "add_flags", lambda parser: parser.section("Mine")("--huber_c", float, 0.1, ""))
    args = trainer.parse_args(words("out", "--huber_c 0.5"))
    assert (args.huber_c, args.huber_threshold) == (0.5, 0.1)


def test_what_is_honoured_roughly_or_ignored_is_in_the_model_card(project, capsys):
    (project / "x.toml").write_text("weighted_captions = true\n" + MAIN)
    accepted = ["--report_to", "none", "--accept_differences", "weighted_captions"]
    trainer.main(copy.deepcopy(trainer.parse_args(["--config", "x.toml", *accepted])))
    card = (project / "theirs" / "README.md").read_text()
    assert "differs: weighted_captions: brackets in a caption would be text" in card and "does not know: epoch" in card
    assert capsys.readouterr().out.count("brackets in a caption") == 1


def test_a_config_without_a_network_is_a_full_finetune(project):
    (project / "y.toml").write_text("train_data_dir = 'img'\nresolution = 32\nlearning_rate_te = 1e-6")
    shutil.copytree("ball", "img/1_sks ball")
    run = run_words(["--config", "y.toml", "--pretrained_model_name_or_path", "base", "--max_train_steps", 1])
    assert (run.args.learning_rate, run.args.text_encoder_lr) == (2e-6, 1e-6)
    assert (run.folder / "model_index.json").exists() and any(
        "text_encoder" in name for name in run.weights.parameters
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("sd", (0.05, 6, 100)), ("flux", (0, 0, 0)), ("chroma", (0, 0, 0)), ("sd3", (0, 0, 100))]
)
def test_a_key_that_a_familys_script_never_reads_does_nothing(name, expected, project, tiny_model, capsys):
    keys = "noise_offset = 0.05\nmultires_noise_iterations = 6\nmin_timestep = 100"
    pasted = f"--pretrained_model_name_or_path {tiny_model(name)} --train_data_dir img --network_module networks.lora"
    pasted += " --noise_offset 0.05 --multires_noise_iterations 6 --min_timestep 100"
    for args in (parsed(project, keys, base=tiny_model(name)), trainer.parse_args(pasted.split())):
        assert (args.noise_offset, args.multires_noise_iterations or 0, args.min_timestep) == expected
    assert ("without effect in this job: noise_offset" in capsys.readouterr().out) == (name != "sd")


def test_a_state_folder_goes_on_from_its_lora_and_its_step(project, baseline):
    (project / "last-state").mkdir()
    shutil.copy(baseline("") / KOHYA, "last-state/model.safetensors")
    (project / "last-state" / "train_state.json").write_text('{"current_epoch": 1, "current_step": 2}')
    run = run_words(["--config", "x.toml", "--resume", "last-state", "--logging_steps", 1])
    assert [line["step"] for line in run.progress.metrics] == [3]
    assert any(weight.abs().max() > 0 for name, weight in run.weights.parameters.items() if "lora_B" in name)
    with pytest.raises(trainer.UserError, match="another trainer's state. Give it to --resume"):
        train("out", "--resume_from_checkpoint last-state")
    with pytest.raises(trainer.UserError, match="has had 2 steps, and the run has 2"):
        checked_job(["--config", "x.toml", "--resume", "last-state", "--max_train_steps", 2, "--output_dir", "out"])


@pytest.mark.parametrize("path", [r"D:\train\new", r"D:\new", r".\train", r"data\new", r"C:/my photos\reg"])
def test_a_backslash_that_parses_as_an_escape_is_named(path, project):
    with pytest.raises(trainer.UserError, match="backslash in reg_data_dir .* 'single quotes'"):
        parsed(project, f'reg_data_dir = "{path}"')
    assert parsed(project, f"reg_data_dir = '{path}'\ntraining_comment = \"two\\nlines of text\"").reg_data_dir == path


def test_no_install_command_is_made_of_a_configs_text(project):
    with pytest.raises(trainer.UserError, match="Give --optimizer one of") as error:
        parsed(project, "optimizer_type = 'LoraEasyCustomOptimizer.compass.Compass'")
    assert "pip" not in str(error.value)


Z, KLEIN = {"cap_embedder.1.weight": [1]}, {"double_stream_modulation_img.lin.weight": [1, 4096]}
QWEN, KREA = {"transformer_blocks.0.img_mod.1.weight": [1]}, {"txtfusion.projector.weight": [1]}
FLUX = {"double_blocks.0.img_attn.qkv.weight": [1], "guidance_in.in_layer.bias": [1]}


@pytest.mark.parametrize(
    ("marks", "file", "flags", "expected"),
    [
        (Z, "z_image_bf16", "", "Tongyi-MAI/Z-Image is gated"),
        (Z, "z_image_turbo_bf16", "", "Z-Image-Turbo is gated"),
        (Z, "z_image_de_turbo_v1", "", "Z-Image is gated"),
        (Z, "my_mix", "", "Give --single_file_config Tongyi-MAI/Z-Image or Tongyi-MAI/Z-Image-Turbo"),
        (KLEIN, "flux-2-klein-9b", "--model_version klein-base-9b", "klein-base-9B is gated"),
        (KLEIN, "flux-2-klein-9b", "", "klein-9B is gated"),
        (QWEN, "my_mix", "--model_version edit-2511", "Edit-2511 is gated"),
        (QWEN, "my_mix", "--network_module networks.lora_qwen_image", "Qwen/Qwen-Image is gated"),
        (KREA, "turbo", "", "Krea-2-Turbo is gated"),
        (KREA, "krea2", "", "Give --single_file_config"),
        (FLUX, "my_mix", "--network_module networks.lora_flux", "Kontext-dev is gated"),
    ],
)
def test_a_files_model_is_told_by_the_keys_or_its_name_or_asked(marks, file, flags, expected, project):
    """The Hub is off, so the refusal shows which repository was taken."""
    save_file({key: torch.zeros(shape) for key, shape in marks.items()}, f"{file}.safetensors")
    with pytest.raises(trainer.UserError, match=expected):
        trainer.parse_args(f"--dit {file}.safetensors --train_data_dir img {flags}".split())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("network_dim = 8\nnetwork_args = ['algo=lokr', 'factor=-1']", (None, False)),
        ("network_dim = 100000\nnetwork_args = ['algo=lokr', 'factor=6']", (6, True)),
        ("network_args = ['algo=lokr', 'full_matrix=True']", (None, True)),
    ],
)
def test_a_lokr_of_lycoris_keeps_its_factor_and_its_full_rank(keys, expected, project):
    args = parsed(project, keys, module="lycoris.kohya")
    assert (args.adapter, args.lokr_factor, args.lokr_full_rank) == ("lokr", *expected)


def test_lycoris_adapts_sdxls_first_convolution_but_not_its_added_embedding(project, tiny_model):
    args = parsed(project, "network_args = ['algo=lokr']", base=tiny_model("sdxl"), module="lycoris.kohya")
    source = source_of(args)
    targets = trainer.find_targets(source.placeholder("unet"), args, source.family)
    assert {"conv_in", "time_embedding.linear_1"} <= set(targets) and "add_embedding.linear_1" not in targets


def trained_layers(run):
    return {name.partition(".lora_")[0].split(".", 3)[3] for name in run.weights.parameters}


def test_a_job_for_anima_has_that_scripts_defaults_and_its_encoders_file(project, tiny_model):
    encoder = tiny_model("anima") / "text_encoder" / "model.safetensors"
    base = {"base": tiny_model("anima"), "module": "networks.lora_anima"}
    keys = f"qwen3 = '{encoder}'\nattn_mode = 'torch'\nmlp_lr = 0.1\n"
    with pytest.raises(trainer.UserError, match="text encoder would not be trained"):
        parsed(project, keys, **base)
    args = parsed(project, keys + "network_train_unet_only = true\nresolution = 32", **base)
    assert (args.weighting_scheme, args.timestep_shift, args.text_encoder) == ("logit_normal", 1, str(encoder))
    shutil.copytree("ball", "img/1_sks ball")
    attention = {f"attn{number}.{layer}" for number in "12" for layer in ("to_q", "to_k", "to_v", "to_out.0")}
    run = run_words(["--config", "y.toml", "--max_train_steps", 1])
    assert trained_layers(run) == attention | {"ff.net.0.proj", "ff.net.2"}


@pytest.mark.parametrize(("name", "module", "count"), [("qwen21", "qwen_image_21", 2 * 7), ("flux3", "flux_3", 6 * 6)])
def test_a_job_of_musubi_for_the_newest_families_trains_their_blocks(name, module, count, project, tiny_model):
    keys = "timestep_sampling = 'shift'\ndiscrete_flow_shift = 3.0\n"
    args = parsed(
        project,
        keys + "resolution = 32\ncaption_extension = '.txt'\nvae_tiling = true",
        base=tiny_model(name),
        module=f"networks.lora_{module}",
    )
    assert (args.timestep_shift, args.training_adapter) == (3, ["none"] if name == "qwen21" else None)
    shutil.copytree("ball", "img/1_sks ball")
    assert len(run_words(["--config", "y.toml", "--max_train_steps", 1]).model.adapter.layers) == count
