"""Work with a finished LoRA: a run, or a file of any trainer.

    dreambooth-lora inspect dog
    dreambooth-lora resize dog --rank 4 --output small.safetensors
    dreambooth-lora merge dog ink.safetensors --strengths 1 0.5 --output both.safetensors
    dreambooth-lora convert rex.safetensors --to comfyui --output rex-comfyui.safetensors
    dreambooth-lora bake dog --pretrained_model_name_or_path base.safetensors --output baked.safetensors
    dreambooth-lora finish dog

Only bake reads the base model's weights. No file is replaced without --overwrite.
"""

import argparse
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.baking import Baker
from dreambooth_tools.adapters.changes import Change, shares_kept
from dreambooth_tools.adapters.export import ExportOptions, serialize
from dreambooth_tools.adapters.files import LAYOUTS, LoraFile, in_layout
from dreambooth_tools.adapters.layouts import parts_by_layer
from dreambooth_tools.adapters.reading import (
    EXPERT_KEY,
    EXTRA_PARAMETERS,
    leave_out_weights,
    merge_loras,
    read_whole_lora,
)
from dreambooth_tools.cli.finished import FAMILY_HELP, families_from, find_lora, read_run_options, run_around
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.published import other_experts_file
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import BASE_FLAG, check_format, open_weights, original_config_path
from dreambooth_tools.reports.card import SETTINGS
from dreambooth_tools.reports.reporting import finish_stopped_run
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.utils.basics import DTYPES, MIB, Tensors, unique
from dreambooth_tools.utils.console import counted, say, say_notes, warn
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import write_file
from dreambooth_tools.utils.flags import COUNT, REAL, number, path_text, up_to
from dreambooth_tools.utils.hub import local_file, names_a_file
from dreambooth_tools.utils.manifest import read_header
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries

KEPT_SHARE = number(float, "a share above 0 and up to 1, such as 0.95", lambda x: 0 < x <= 1)
OF_ONE_LORA = ("ss_", "training_info", "modelspec.title")  # how the header's keys begin that a merge leaves out
NOTICEABLE_ROUNDING = 0.25


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)

    def add_verb(name: str, text: str, count: str | int = 1, writes: str = "") -> Parser:
        verb = verbs.add_parser(name, help=text, description=text)
        add = verb.add_argument
        add("loras", type=path_text, nargs=count, metavar="LORA", help="A run, a file, or its address on the Hub.")
        add("--step", type=COUNT, help="Which step of a run to take. Default: its best.")
        add(BASE_FLAG, type=path_text, help="The base model. Default: the run's, or the one that the layers fit.")
        add("--single_file_config", type=path_text, help="The pipeline of a base that is a transformer in one file.")
        add("--family", type=path_text, action="append", metavar="FILE", help=FAMILY_HELP)
        add("--cache_dir", type=path_text, help="The folder that keeps downloaded models.")
        if writes:
            add("--output", type=path_text, required=True, help=writes)
            add("--overwrite", action="store_true", help="Replace the file that --output names.")
            add("--allow_partial_lora", action="store_true", help="Go on even if some weights have to be left out.")
        if writes and name != "bake":
            add("--dtype", "--save_dtype", choices=DTYPES, help="The precision. Default: the file's; for merge, fp32.")
        return verb

    file = "The .safetensors file to write."
    add_verb("inspect", "Say what a LoRA is, how it was trained, and how much a lower rank would lose.")
    sizes = add_verb("resize", "Write the best LoRA of a lower rank.", writes=file).add_mutually_exclusive_group()
    sizes.add_argument("--rank", type=up_to(4096), help="The new rank.")
    sizes.add_argument("--keep", type=KEPT_SHARE, help="Take the least rank that keeps this share of the change.")
    merge = add_verb("merge", "Write the exact sum of several LoRAs.", count="+", writes=file)
    merge.add_argument("--strengths", type=REAL, nargs="+", help="One for each LoRA. Default: 1.")
    merge.add_argument("--to", choices=LAYOUTS, help="The layout. Default: diffusers if the first LoRA is in that.")
    convert = add_verb("convert", "Write a LoRA in the layout of another program.", writes=file)
    convert.add_argument("--to", choices=LAYOUTS, required=True, help="The file for comfyui serves A1111 too.")
    bake = add_verb(
        "bake", "Write the base model with a LoRA in its weights.", writes="A file or a folder, as the base is."
    )
    bake.add_argument("--strength", type=REAL, default=1.0, help="The strength of the LoRA. Default: 1.")
    bake.add_argument("--variant", help="The files of a base on the Hub to fetch, such as fp16. Default: the run's.")
    text = "Finish a stopped run where it stands: write its result, its named file and its model card."
    verbs.add_parser("finish", help=text, description=text).add_argument(
        "run", type=path_text, help="Its --output_dir."
    )
    return parser.parse_args(argv)


def base_options(args: argparse.Namespace, file: Path) -> ModelOptions | None:
    """Those of the base that the user has named, or else of the one of the run that a file lies in."""
    if args.pretrained_model_name_or_path:
        return ModelOptions.of(args)
    run = run_around(file)
    if not run:
        return None
    given = {name: vars(args)[name] for name in ("variant", "cache_dir") if vars(args).get(name) is not None}
    return ModelOptions.of(read_run_options(run.path), **given)


def open_lora(name: str, args: argparse.Namespace) -> LoraFile:
    options = AdapterOptions.of(args)
    families = families_from(args.family)
    _, path = find_lora(name, "the LoRA", options, args.step)
    base = base_options(args, path)

    def bases() -> Iterator[ModelSource]:
        if base and (base.single_file_config or not names_a_file(base.pretrained_model_name_or_path)):
            source = ModelSource(base, families)
            if args.pretrained_model_name_or_path:
                source.family  # noqa: B018  # a mistake in that flag is not passed over
            yield source

    extra = path.with_name(EXTRA_PARAMETERS)
    if args.verb != "inspect" and Path(name).is_dir() and extra.is_file():
        keys = list(open_weights(str(extra), "the run's", options)[0])
        leave_out_weights(
            keys, f"Only the run's own hook can place the weights in {extra}", "Use that program", options
        )
    other = Path(other_experts_file(str(path)))
    if args.verb != "bake" and Path(name).is_dir() and EXPERT_KEY in read_header(path) and other.is_file():
        raise UserError(f"{name} has a file for each of Wan 2.2's experts. Give {path}, and then {other}.")
    return LoraFile(path, bases(), families, options)


def check_output(args: argparse.Namespace, is_a_file: bool = True) -> Path:
    path = Path(args.output)
    if is_a_file != (path.suffix == ".safetensors"):
        wanted = "end in .safetensors" if is_a_file else "name a folder, as the base is one"
        raise UserError(f"--output {path} must {wanted}. Rename it.")
    if path.is_dir() or (os.path.lexists(path) and not is_a_file):
        raise UserError(f"--output {path} exists, and a folder is never replaced. Choose another.")
    if os.path.lexists(path) and not args.overwrite:
        raise UserError(f"--output {path} exists. Choose another, or add --overwrite.")
    return path


def write_lora(tensors: Tensors, header: dict[str, str], like: LoraFile | None, args: argparse.Namespace) -> None:
    """In --dtype, or else in the precision of the file that it was made from."""
    usual = next((name for name, dtype in DTYPES.items() if like and dtype == like.dtype), "fp32")
    content = serialize(tensors, header, ExportOptions(save_dtype=args.dtype or usual))
    write_file(Path(args.output), content)
    say_notes()
    say(f"Wrote {args.output}: {len(content) / MIB:.3g} MiB, in {args.dtype or usual}.")


def printable(text: object) -> str:
    """A stranger's header may hold anything."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))[:500]


def kinds_of_layers(lora: LoraFile) -> str:
    """Counted by the last word of their names, as diffusers has those if the base is known."""
    names = list(lora.layers)
    with suppress(UserError):
        names = list(parts_by_layer(lora.read_for(lora.source)))
    by_component: dict[str, Counter[str]] = {}
    for name in names if lora.known_base else []:
        ending = name.removesuffix(".0").removesuffix(".2").rpartition(".")[2]
        by_component.setdefault(name.partition(".")[0], Counter())[ending] += 1
    parts = [f"{kinds.total()} in the {name} ({', '.join(sorted(kinds))})" for name, kinds in by_component.items()]
    return "; ".join(parts) or f"{len(names)}, such as {names[0]}"


def inspect(args: argparse.Namespace) -> None:
    lora = open_lora(args.loras[0], args)
    header = lora.header
    changes = list(lora.changes.values())
    ranks = sorted({len(change.singular_values) for change in changes})
    step = header.get("ss_steps")
    with suppress(KeyError, ValueError, TypeError):
        step = json.loads(header["training_info"])["step"]
    tags: Counter[str] = Counter()
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        tags = sum(map(Counter, json.loads(header["ss_tag_frequency"]).values()), Counter())
    trigger = header.get("modelspec.trigger_phrase")
    facts = {
        "File": f"{lora.path}, {lora.path.stat().st_size / MIB:.3g} MiB in {str(lora.dtype).removeprefix('torch.')}",
        "Kind": lora.kind,
        "Family": lora.known_base[0] if lora.known_base else "none that is known here",
        "Base model": header.get("base_model")
        or header.get("ss_sd_model_name")
        or header.get("ss_base_model_version"),
        "Layout": lora.layout,
        "Rank": f"{ranks[0]} to {ranks[-1]}" if ranks[1:] else ranks[0],
        "Layers": kinds_of_layers(lora),
        "Trigger": trigger or "not in the header",
        "Most frequent tags": None if set(tags) <= {trigger} else ", ".join(tag for tag, _ in tags.most_common(8)),
        "Merged from": header.get("merged_from"),
        "Step": step,
        "Photos": header.get("ss_num_train_images"),
        **{name: header.get(key) for key, name in SETTINGS.items()},
    }
    for name, value in facts.items():
        if value not in (None, "None"):
            say(f"{name}: {printable(value)}")
    if lora.kind == "DoRA":
        say("What a lower rank would lose of a DoRA depends on the base's weights.")
        return
    kept = shares_kept(changes)
    lower = [2**power for power in range(8) if 2**power < len(kept)]
    if lower:
        say("A lower rank would lose this share of the change, by its squared norm:")
    for rank in lower:
        say(f"  rank {rank}: {1 - kept[rank - 1]:.1%}")


def say_what_was_lost(changes: dict[str, Change], rank: int) -> None:
    def lost(of: Sequence[Change]) -> float:
        return max(0.0, 1 - shares_kept(of)[:rank][-1].item())

    worst = max(changes, key=lambda path: lost([changes[path]]))
    overall = f"Rank {rank} loses {lost(list(changes.values())):.1%} of the change, by its squared norm"
    say(f"{overall}. The layer that loses most is {printable(worst)}, with {lost([changes[worst]]):.1%}.")


def resize(args: argparse.Namespace) -> None:
    if not (args.rank or args.keep or args.dtype):
        raise UserError("Say how small the LoRA is to be: give --rank, --keep or --dtype.")
    check_output(args)
    lora = open_lora(args.loras[0], args)
    if not (args.rank or args.keep):
        write_lora(*lora.unchanged(), lora, args)
        return
    kept = shares_kept(list(lora.changes.values()))
    rank = min(args.rank or int((kept < args.keep - 1e-9).sum()) + 1, len(kept))
    tensors, header = lora.resized(rank)
    say_what_was_lost(lora.changes, rank)
    write_lora(tensors, header, lora, args)


def merge(args: argparse.Namespace) -> None:
    strengths = args.strengths or [1.0] * len(args.loras)
    if len(strengths) != len(args.loras):
        raise UserError(
            f"--strengths has {counted(strengths, 'number')} for {counted(args.loras, 'LoRA')}. Give one each."
        )
    check_output(args)
    loras = [open_lora(name, args) for name in args.loras]
    for lora in loras:
        lora.refuse_a_dora("merged")
    source = next((lora for lora in loras if lora.known_base), loras[0]).source
    total = merge_loras([lora.read_for(source) for lora in loras], strengths, source)

    header = {key: value for key, value in loras[0].lasting_header.items() if not key.startswith(OF_ONE_LORA)}
    wanted = [lora for lora, strength in zip(loras, strengths, strict=True) if strength > 0]
    triggers = unique(filter(None, (lora.header.get("modelspec.trigger_phrase") for lora in wanted)))
    header["modelspec.trigger_phrase"] = ", ".join(triggers)
    header["ss_tag_frequency"] = json.dumps({"subject": dict.fromkeys(triggers, 1)})
    names = [Path(name).resolve().name for name in args.loras]
    header["merged_from"] = ", ".join(
        f"{name} at {strength:g}" for name, strength in zip(names, strengths, strict=True)
    )
    layout = args.to or ("diffusers" if loras[0].layout == "diffusers'" else "comfyui")
    write_lora(*in_layout(total, source, layout, header), None, args)


def convert(args: argparse.Namespace) -> None:
    check_output(args)
    lora = open_lora(args.loras[0], args)
    write_lora(*in_layout(lora.read_for(lora.source), lora.source, args.to, lora.lasting_header), lora, args)


def fetch_pipeline(source: ModelSource) -> Path:
    """The folder of a base, which is downloaded if it is on the Hub."""
    import diffusers

    if Path(source.name).is_dir():
        return Path(source.name)
    with source.loading():
        if issubclass(source.family, Modular):
            patterns = ["*model_index.json", *(f"{name}/*" for name in source.component_names)]
            return Path(huggingface_hub.snapshot_download(source.name, allow_patterns=patterns, **source.hub_keywords))
        options = {"variant": source.options.variant or None, "use_safetensors": True, **source.hub_keywords}
        return Path(diffusers.DiffusionPipeline.download(source.name, **options))


def bake(args: argparse.Namespace) -> None:
    lora = open_lora(args.loras[0], args)
    options = base_options(args, lora.path)
    if not options:
        raise UserError(f"{lora.path} lies in no run that would tell its base. Add {BASE_FLAG}.")
    base = ModelSource(options, lora.families)
    check_format(base.name, BASE_FLAG)
    output = check_output(args, is_a_file=base.is_single_file)
    if output.resolve().is_relative_to(Path(base.name).resolve()):
        raise UserError(f"--output {output} would change the base itself. Choose another.")
    names = lora.source if base.is_single_file else base
    tensors = (
        lora.read_for(names) if base.is_single_file else read_whole_lora(lora.path, "the LoRA", base, lora.options)
    )
    baker = Baker(tensors, names, args.strength, lora.options)
    if base.is_single_file:
        baker.bake_file(Path(local_file(base.name, BASE_FLAG, options)), output)
        config = original_config_path(base.name, options)  # which may say what the model predicts
        if config and not output.with_suffix(".yaml").exists():
            shutil.copyfile(config, output.with_suffix(".yaml"))
    else:
        baker.bake_folder(fetch_pipeline(base), base.component_names, output)
    say_notes()
    say(f"Wrote {output}. Rounding to the base's precision is {baker.share_rounded:.1%} of the LoRA's change.")
    if baker.share_rounded > NOTICEABLE_ROUNDING:
        warn("So small a change is blurred by that rounding. Compare the pictures, or bake into a more precise base.")


def finish(args: argparse.Namespace) -> None:
    finish_stopped_run(RunFolder.find(Path(args.run)))


VERBS = {verb.__name__: verb for verb in (inspect, resize, merge, convert, bake, finish)}


def main(args: argparse.Namespace) -> None:
    set_up_libraries()
    VERBS[args.verb](args)


def cli() -> None:
    run_command(lambda: main(parse_args()), "Close other programs.")


if __name__ == "__main__":
    cli()
