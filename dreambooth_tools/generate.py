"""Generate pictures, or clips on Wan, with a run's best step, or with any LoRA file and its base model.

    dreambooth-generate dog "a photo of sks dog on the moon" --count 4
    dreambooth-generate rex.safetensors "sks dog" --pretrained_model_name_or_path black-forest-labs/FLUX.1-dev

A file needs no base model if its header names one on the Hub.
The base model is fitted to the GPU. These flags of the trainer change how it is loaded:
"""

import argparse
import itertools
import secrets
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from dreambooth_tools.adapters.export import data_hash
from dreambooth_tools.adapters.layouts import SETTINGS_KEY
from dreambooth_tools.adapters.reading import merge_loras
from dreambooth_tools.cli.finished import (
    LOADING_FLAGS,
    SamplingJob,
    families_from,
    find_lora,
    is_a_run,
    parse_with_overrides,
    run_around,
)
from dreambooth_tools.data.listing import find_subjects
from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.sampling.clips import save_clip
from dreambooth_tools.sampling.sampler import UsedLora, a1111_parameters, save_png
from dreambooth_tools.sampling.samples import (
    FRAMES,
    SAMPLERS,
    WHOLE_PROMPT,
    check_sides,
    fill_in_triggers,
    parse_samples,
    reference_settings,
    seeds_of,
)
from dreambooth_tools.training.folder import RunFolder, step_of
from dreambooth_tools.utils.console import progress_bar, say, say_notes
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import atomic_write, is_valid_text, sha256
from dreambooth_tools.utils.flags import AMOUNT, COUNT, IMAGE_SIDE, REAL, SAMPLING_STEPS, SEED, path_text, up_to
from dreambooth_tools.utils.hub import HubOptions, hub_id, local_file, names_a_file, public_name
from dreambooth_tools.utils.manifest import read_header
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries

AS_TRAINER_FLAGS = {
    "count": "num_validation_images",
    "width": "validation_width",
    "height": "validation_height",
    "seed": "validation_seed",
    "strength": "validation_lora_scale",
    "negative_prompt": "validation_negative_prompt",
    "steps": "validation_inference_steps",
    "guidance": "validation_guidance_scale",
    "sampler": "validation_sampler",
    "frames": "validation_frames",
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in LOADING_FLAGS), 119))
    add = parser.add_argument
    add("lora", type=path_text, help="A run's --output_dir, or a LoRA's file or its address on the Hub.")
    add("prompt", help="What to draw. With a run, [trigger] is filled in.")
    add("--step", type=COUNT, help="Which training step of a run to generate with. Default: its best.")
    add("--count", type=up_to(1000), default=1, help="How many pictures to generate. Default: 1.")
    add("--width", type=IMAGE_SIDE, help="Default: the width of the run's samples, or the base model's.")
    add("--height", type=IMAGE_SIDE, help="Default: the height of the run's samples, or the base model's.")
    add("--seed", type=SEED, help="The seed of the first picture. Default: a random one.")
    add("--strength", type=REAL, default=1.0, help="The strength of the LoRA. Default: 1.")
    add("--second_lora", type=path_text, help="Another run or file for the same base, such as a style.")
    add("--second_strength", type=REAL, help="The strength of the second LoRA. Default: 1.")
    add("--reference", type=path_text, nargs="+", action="extend", help="Pictures to edit, or for IF II to enlarge.")
    add("--negative_prompt", help="What to steer away from. Default: the negative prompt of the run's samples.")
    add("--steps", type=SAMPLING_STEPS, help="Sampling steps. Default: the run's, or the base model's.")
    add("--guidance", type=AMOUNT, help="The guidance scale. Default: the run's, or the base model's.")
    add("--sampler", choices=["model", *SAMPLERS], help="Default: the sampler of the run's samples.")
    add("--frames", type=FRAMES, help="The frames of a clip of Wan's, or 1 for a picture. Default: the run's, or 33.")
    add("--output_dir", type=path_text, default="generated", help="The folder for the pictures. Default: generated.")
    options = parse_with_overrides(parser, argv, LOADING_FLAGS, "generating")
    if not all(is_valid_text(text) for text in (options.prompt, options.negative_prompt or "")):
        raise UserError("The prompt is not valid text. Check the encoding of the terminal or the script.")
    if options.second_strength is not None and not options.second_lora:
        raise UserError("--second_strength needs --second_lora. Add it.")
    return options


def base_in_header(name: str, options: HubOptions) -> str:
    """The model on the Hub that a LoRA's file says it was trained on."""
    remedy = "Give a run's --output_dir, or add --pretrained_model_name_or_path for a LoRA's file."
    header = read_header(Path(local_file(name, "the LoRA", options)))
    model = header.get("ss_sd_model_name", "")
    names = [header.get("base_address", ""), "" if names_a_file(model) else header.get("base_model", ""), model]
    for base in names:
        if base.isprintable() and "/" in (hub_id(base) or ""):
            say(f"The header of {name} names its base: {base}")
            return base
    hint = model or header.get("ss_base_model_version") or header.get("modelspec.architecture")
    if hint:
        raise UserError(f"The header of {name} calls its base {hint!r}, which is no model on the Hub. {remedy}")
    raise UserError(f"{name} is not the folder of a run, nor a file that names its base. {remedy}")


def choose_job(options: argparse.Namespace) -> SamplingJob:
    given = {flag: vars(options)[name] for name, flag in AS_TRAINER_FLAGS.items() if vars(options)[name] is not None}
    overrides: dict[str, Any] = {"validation_seed": secrets.randbits(32)} | given | options.overrides
    overrides["validation_image"] = options.reference
    overrides["validation_prompt"] = [options.prompt]
    families = families_from(options.family)
    if is_a_run(Path(options.lora)):
        return SamplingJob.of_run(RunFolder.find(Path(options.lora)), overrides, families)
    if "pretrained_model_name_or_path" not in overrides:
        run = run_around(Path(options.lora))
        if run:
            return SamplingJob.of_run(run, overrides, families)
        hub = HubOptions(cache_dir=overrides.get("cache_dir"))
        overrides["pretrained_model_name_or_path"] = base_in_header(options.lora, hub)
    return SamplingJob.of_base(overrides, families)


def choose_sample(options: argparse.Namespace, job: SamplingJob) -> Sample:
    texts = [options.prompt]
    if "[trigger]" in options.prompt.lower() or WHOLE_PROMPT in options.prompt:
        texts = fill_in_triggers(texts, find_subjects(job.data)) if is_a_run(Path(options.lora)) else []
    if len(texts) != 1:
        raise UserError("[trigger] can stand only for the one subject of a run. Write the trigger out.")
    text = texts[0] + reference_settings(job.options.validation_image or [])
    (sample,) = parse_samples([text], job.options, job.family, View)
    check_sides([sample], job.family)
    return replace(sample, frames=job.options.frames)


def hash_for_a1111(file: Path) -> str:
    """That of the file which A1111's users have: of a run's two, the one in kohya's layout."""
    run = run_around(file)
    if run and SETTINGS_KEY in read_header(file):
        file = run.files_of_step(step_of(file)).get(run.names.kohya, file)
    if file.suffix != ".safetensors":
        return sha256(file)[:12]
    return data_hash(file.read_bytes())[:12]


def save_picture(folder: Path, image: Image.Image, sample: Sample, seed: int, parameters: str, family: Family) -> Path:
    """Under the first number that is free, and its seed."""
    taken = {path.name.partition("-")[0] for path in folder.iterdir()}
    number = next(f"{index:05d}" for index in itertools.count() if f"{index:05d}" not in taken)
    path = folder / f"{number}-{seed}.{'png' if sample.frames == 1 else 'webp'}"
    with atomic_write(path) as temporary:
        if sample.frames == 1:
            save_png(temporary, image, sample, seed, parameters=parameters)
        else:
            save_clip(temporary, image, sample, family, parameters)
    return path


def main(options: argparse.Namespace) -> list[Path]:
    """Generate and save the pictures, and return their paths."""
    set_up_libraries()
    job = choose_job(options)
    sample = choose_sample(options, job)
    for given in filter(None, (options.lora, options.second_lora)):
        if is_a_run(Path(given)):
            job.check_extra_parameters(Path(given))
    name, file = find_lora(options.lora, "the LoRA", job.adapter, options.step)
    lora = job.read_lora(file, "the LoRA")
    used = [UsedLora(name, sample.lora_scale, hash_for_a1111(file))]
    if options.second_lora:
        second_name, second_file = find_lora(options.second_lora, "--second_lora", job.adapter)
        second_strength = 1.0 if options.second_strength is None else options.second_strength
        second = job.read_lora(second_file, "--second_lora")
        lora = merge_loras([lora, second], [sample.lora_scale, second_strength], job.source)
        second_name = second_name if second_name != name else f"{name}_2"
        used.append(UsedLora(second_name, second_strength, hash_for_a1111(second_file)))
        sample = replace(sample, lora_scale=1.0)
    folder = Path(options.output_dir)
    with as_user_error(f"Cannot write in --output_dir {folder}", "Choose a folder that you may write in."):
        folder.mkdir(parents=True, exist_ok=True)

    job.start()
    say(f"Generating with {file}, in {sample.steps} steps at guidance {sample.guidance_scale:g}")
    _, sampler = job.load(lora, [sample])
    say_notes()

    model = Path(public_name(job.source.name)).name.removesuffix(".safetensors")
    seeds = seeds_of(sample, job.options)
    paths = []
    with progress_bar("Pictures", seeds) as bar:
        for seed, image in zip(bar, sampler.generate(sample, seeds), strict=True):
            parameters = a1111_parameters(sample, seed, used, model, sampler.family)
            paths.append(save_picture(folder, image, sample, seed, parameters, sampler.family))
            say(str(paths[-1]))
    return paths


def cli() -> None:
    run_command(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --width and --height.")


if __name__ == "__main__":
    cli()
