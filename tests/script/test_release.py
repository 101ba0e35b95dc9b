"""What a release promised to commands and programs."""

import copy
import json
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
from runs import DATA, ROOT, SAMPLES, differ, lora, options, train, trainer, words

from dreambooth_tools.cli.defaults import SAMPLING_FLAGS


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "stored").glob("release-*.json")), ids=lambda path: path.stem
)
def test_a_releases_flags_stay(path):
    parser = trainer.build_parser()
    for name, (*spelling, choices) in json.loads(path.read_text())["flags"].items():
        action = parser.flags[name].action
        default = parser.defaults[name]
        if name in SAMPLING_FLAGS and spelling[1]:  # only a distilled base has another now
            default = vars(options())[name]
        assert [action.option_strings, default, action.nargs] == spelling, name
        assert set(choices) <= set(action.choices or []), name


PROMISED = """
    cli main parse_args add_flags before_load add_trainable_parameters before_training after_step compute_loss
    export_files loading_the_result add_adapters find_targets FAMILIES Family StableDiffusion Parser POSITIVE AMOUNT
    Args Tensors TrainedModel Run Batch Objective Sample View UserError serialize lora_strength uniform release_memory
    CHECKPOINT_FORMAT read_checkpoint load_checkpoint
"""
REPLACEABLE = """
    add_flags before_load add_trainable_parameters before_training after_step compute_loss export_files
    loading_the_result add_adapters find_targets serialize lora_strength uniform release_memory read_checkpoint
    load_checkpoint collate_fn encode_prompt save_checkpoint log_validation merit Parser TrainedModel Run Batch
    DreamBoothDataset DDPM TorchTracemalloc
"""


def test_the_names_that_the_docs_and_examples_use_are_the_scripts():
    pages = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.*"), ROOT / "README.md"]
    used = {name for page in pages for name in re.findall(r"\btrainer\.(\w+)", page.read_text())}
    used.remove("zip")  # the notebook's upload
    assert [name for name in {*used, *PROMISED.split()} if not hasattr(trainer, name)] == []


def test_a_replaced_function_or_class_is_the_one_that_runs(tiny_model, tmp_path, monkeypatch, no_plot):
    spies = {name: mock.Mock(side_effect=getattr(trainer, name)) for name in REPLACEABLE.split()}
    flags = f"--output_preservation_weight 1 --class_prompt ball --validation_data_dir {DATA / 'held_out'} "
    flags += "--checkpointing_steps 1 --resolution 16 --lora_layers to_q "
    flags += SAMPLES + f"--subject_score_model {tiny_model('dino')} "
    train(tmp_path, flags + "--max_train_steps 1")
    for name, spy in spies.items():
        monkeypatch.setattr(trainer, name, spy)
    train(tmp_path, flags + "--resume_from_checkpoint latest")
    assert [name for name, spy in spies.items() if not spy.called] == []
    assert spies["find_targets"].call_count == 2  # before the download too
    assert spies["serialize"].call_count == 2 * spies["export_files"].call_count  # the kohya file too


def test_a_replaced_list_of_families_is_the_one_that_is_searched(tmp_path, monkeypatch, no_plot):
    mine = type("Mine", (trainer.StableDiffusion,), {"targets": ("to_v",)})
    monkeypatch.setattr(trainer, "FAMILIES", [mine])
    train(tmp_path, "--resolution 16")
    assert all(".to_v." in key for key in lora(tmp_path))


def test_a_subclass_of_view_loads_every_crop_and_has_entries_of_its_own_on_disk(tmp_path, monkeypatch, no_plot):
    loaded = set()

    class Inverted(trainer.View):
        def load(self, interpolation):
            loaded.add(Path(self.photo.name).parent.name)
            pixels, mask = super().load(interpolation)
            return -pixels, mask

    flags = f"--disk_cache_dir {tmp_path / 'cache'} --validation_data_dir {DATA / 'held_out'} --resolution 16"
    train(tmp_path / "plain", flags)
    monkeypatch.setattr(trainer, "View", Inverted)
    train(tmp_path / "inverted", flags)
    assert loaded == {"subject", "held_out"} and differ(tmp_path / "plain", tmp_path / "inverted")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda args: pickle.loads(pickle.dumps(args))])
def test_parsed_options_can_be_copied_and_sent_to_another_process(duplicate, monkeypatch):
    monkeypatch.setattr(trainer, "run_job", lambda job, _: job)
    flags = "--rank 4 --preset subject --skip_final_inference --max_train_steps 9"
    assert trainer.main(duplicate(trainer.parse_args(words("unused", flags)))).args.rank == 4  # given, so not 16
