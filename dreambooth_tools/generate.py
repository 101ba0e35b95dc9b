"""Generate pictures with a run's best step, or with any LoRA file and its base.

    dreambooth-generate dog "a photo of sks dog on the moon" --count 4
    dreambooth-generate rex.safetensors "sks dog" --pretrained_model_name_or_path black-forest-labs/FLUX.1-dev

The base is fitted to the GPU. These flags of the trainer change how it is loaded:
"""

import itertools
import secrets
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from dreambooth_tools.basics.console import progress_bar, say
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import atomic_write, is_valid_text
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.basics.process import check_versions, run_command, set_up_libraries
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.finished.loading import check_extra_parameters, load_sampler, start_sampling
from dreambooth_tools.finished.options import (
    LOADING_FLAGS,
    folder_of_run,
    options_without_a_run,
    parse_with_overrides,
    sampling_options,
)
from dreambooth_tools.finished.sampler import LoraSampler, best_lora
from dreambooth_tools.lora.init_lora import adapted_layers, load_init_lora, lora_file
from dreambooth_tools.lora.merging import merge_loras
from dreambooth_tools.lora.peft_settings import PEFT_CONFIG
from dreambooth_tools.lora.reading import read_lora
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import AMOUNT, IMAGE_SIDE, REAL, SAMPLING_STEPS, SEED, path_text, up_to
from dreambooth_tools.options.values import with_values
from dreambooth_tools.sources.addresses import local_file, public_name
from dreambooth_tools.validation.generation import a1111_parameters, save_png
from dreambooth_tools.validation.samples import (
    SAMPLERS,
    WHOLE_PROMPT,
    check_sides,
    fill_in_triggers,
    parse_samples,
    reference_settings,
    seeds_of,
)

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
}


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in LOADING_FLAGS), 119))
    add = parser.add_argument
    add("lora", type=path_text, help="A run's --output_dir, or a LoRA's file or its address on the Hub.")
    add("prompt", help="With a run, [trigger] is filled in.")
    add("--count", type=up_to(1000), default=1, help="Pictures to generate. Default: 1.")
    add("--width", type=IMAGE_SIDE, help="Default: that of the run's samples, or the base's own.")
    add("--height", type=IMAGE_SIDE, help="The same.")
    add("--seed", type=SEED, help="Of the first picture. Default: a random one.")
    add("--strength", type=REAL, default=1.0, help="Of the LoRA. Default: 1.")
    add("--second_lora", type=path_text, help="Another run or file for the same base, such as a style.")
    add("--second_strength", type=REAL, help="Default: 1.")
    add("--reference", type=path_text, nargs="+", action="extend", help="Pictures to edit, or for IF II to enlarge.")
    add("--negative_prompt", help="Default: that of the run's samples.")
    add("--steps", type=SAMPLING_STEPS, help="Default: those of the run's samples, or the base's usual ones.")
    add("--guidance", type=AMOUNT, help="The same.")
    add("--sampler", choices=["model", *SAMPLERS], help="The same.")
    add("--output_dir", type=path_text, default="generated", help="No picture in it is replaced. Default: generated.")
    options = parse_with_overrides(parser, argv, LOADING_FLAGS, "generating")
    if not all(is_valid_text(text) for text in (options.prompt, options.negative_prompt or "")):
        raise UserError("The prompt is not valid text. Check the encoding of the terminal or the script.")
    if options.second_strength is not None and not options.second_lora:
        raise UserError("--second_strength needs --second_lora. Add it.")
    return options


def is_a_run(path: Path) -> bool:
    return path.is_dir() and not (path / PEFT_CONFIG).exists()


def choose_options(options: Args) -> tuple[Args, type[Family]]:
    """The trainer's options that generate as this command is told to."""
    given = {flag: vars(options)[name] for name, flag in AS_TRAINER_FLAGS.items() if vars(options)[name] is not None}
    overrides: dict[str, Any] = {"validation_seed": secrets.randbits(32)} | given | options.overrides
    overrides["validation_image"] = options.reference
    overrides["validation_prompt"] = [options.prompt]
    if is_a_run(Path(options.lora)):
        args, family = sampling_options(Path(options.lora), overrides)
    elif "pretrained_model_name_or_path" in overrides:
        args, family = options_without_a_run(overrides)
    else:
        remedy = "Give a run's --output_dir, or add --pretrained_model_name_or_path for a LoRA's file."
        raise UserError(f"{options.lora} is not the folder of a run. {remedy}")
    return args, family


def choose_sample(options: Args, args: Args, family: type[Family]) -> Sample:
    texts = [options.prompt]
    if "[trigger]" in options.prompt.lower() or WHOLE_PROMPT in options.prompt:
        texts = fill_in_triggers(texts, find_subjects(args)) if is_a_run(Path(options.lora)) else []
    if len(texts) != 1:
        raise UserError("[trigger] can stand only for the one subject of a run. Write the trigger out.")
    (sample,) = parse_samples([texts[0] + reference_settings(args.validation_image or [])], args, family, View)
    check_sides([sample], family)
    return sample


def find_lora(name: str, flag: str, args: Args) -> tuple[str, Path]:
    """What a LoRA is called, and its file."""
    path = Path(local_file(name, flag, args))
    if not path.is_dir():
        with blame(f"Cannot read {flag} {name}", "Check the path."):
            path.stat()
        return path.stem, path
    if not is_a_run(path):
        return path.resolve().name, lora_file(str(path), flag, args)
    check_extra_parameters(path, args)
    return folder_of_run(path).resolve().name, best_lora(path)


def options_for(lora: Tensors, args: Args, family: type[Family]) -> Args:
    """The options of adapters that can hold a LoRA, which has its scale multiplied in."""
    in_denoiser, in_encoders = adapted_layers(lora, family)
    rank = max(len(value) for key, value in lora.items() if ".lora_A." in key)
    parts = {"train_unet": bool(in_denoiser), "train_text_encoder": bool(in_encoders)}
    is_dora = any("magnitude" in key for key in lora)
    return with_values(args, parts | {"rank": rank, "lora_alpha": rank, "conv_rank": None, "use_dora": is_dora})


def save_picture(folder: Path, image: Image.Image, sample: Sample, seed: int, parameters: str) -> Path:
    """Under the first number that is free, and its seed."""
    taken = {path.name.partition("-")[0] for path in folder.iterdir()}
    number = next(f"{index:05d}" for index in itertools.count() if f"{index:05d}" not in taken)
    path = folder / f"{number}-{seed}.png"
    with atomic_write(path) as temporary:
        save_png(temporary, image, sample, seed, parameters=parameters)
    return path


def generate_pictures(sampler: LoraSampler, sample: Sample, strengths: dict[str, float], folder: Path) -> list[Path]:
    args = sampler.args
    model = Path(public_name(args.pretrained_model_name_or_path)).name.removesuffix(".safetensors")
    paths = []
    with progress_bar("Pictures", seeds_of(sample, args)) as seeds:
        for seed, image in zip(seeds, sampler.generate(sample), strict=True):
            parameters = a1111_parameters(sample, seed, strengths, model, sampler.family)
            paths.append(save_picture(folder, image, sample, seed, parameters))
            say(str(paths[-1]))
    return paths


def main(options: Args) -> list[Path]:
    """Generate and save the pictures, and return their paths."""
    check_versions()
    set_up_libraries()
    args, family = choose_options(options)
    sample = choose_sample(options, args, family)
    name, file = find_lora(options.lora, "the LoRA", args)
    lora = read_lora(file, "the LoRA", args, family)
    strengths = {name: sample.lora_scale}
    if options.second_lora:
        second_name, second_file = find_lora(options.second_lora, "--second_lora", args)
        second_strength = 1.0 if options.second_strength is None else options.second_strength
        second = read_lora(second_file, "--second_lora", args, family)
        lora = merge_loras([lora, second], [sample.lora_scale, second_strength])
        strengths[second_name if second_name != name else f"{name}_2"] = second_strength
        sample = replace(sample, lora_scale=1.0)
    folder = Path(options.output_dir)
    with blame(f"Cannot write in --output_dir {folder}", "Choose a folder that you may write in."):
        folder.mkdir(parents=True, exist_ok=True)

    args, device = start_sampling(options_for(lora, args, family), family, options.overrides)
    say(f"Generating with {file}, in {sample.steps} steps at guidance {sample.guidance_scale:g}")
    sampler = load_sampler(args, family, device, lora, [sample])
    load_init_lora(sampler.model, lora)
    say_notes()
    return generate_pictures(sampler, sample, strengths, folder)


def cli() -> None:
    run_command(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --width and --height.")


if __name__ == "__main__":
    cli()
