"""The steps from a job to a run. The script's `build_run` takes them in turn."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from dreambooth_tools.basics.devices import release_memory
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.cache.edits import record_encoders
from dreambooth_tools.data.class_images import number_of
from dreambooth_tools.data.images import Photo
from dreambooth_tools.families.base import Family
from dreambooth_tools.fitting.fit import fitted_for_class_images
from dreambooth_tools.fitting.recovery import until_it_fits
from dreambooth_tools.fitting.search import SAMPLING
from dreambooth_tools.loading.memory_options import set_checkpointing, set_swapping
from dreambooth_tools.loading.pipeline import load_family, loading_dtypes
from dreambooth_tools.lora.export import try_export
from dreambooth_tools.lora.init_lora import load_init_lora
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.lora.training_adapter import add_training_adapter
from dreambooth_tools.options.rules import generates_samples, uses_cuda_graphs
from dreambooth_tools.setup.job import Job
from dreambooth_tools.setup.summary import describe_prediction
from dreambooth_tools.sources.configs import component_names
from dreambooth_tools.speed.blocks import compile_blocks
from dreambooth_tools.speed.budget import MemoryLog, memory_budget
from dreambooth_tools.speed.recomputing import mark_modulation_layers
from dreambooth_tools.speed.tuned_layers import fuse_lora_layers
from dreambooth_tools.validation.prior import generate_class_images


def freeze_imports(job: Job) -> None:
    """Keep the imported modules out of garbage collections, each of which would take half a second to walk them.

    Nothing that exists by now is ever collected, so this is for a command, and not for a notebook.
    """
    import diffusers

    getattr(diffusers, job.family.pipeline)
    gc.freeze()


def does_something(hook: Callable[..., None]) -> bool:
    """False for a hook that is still the script's empty one."""
    code = getattr(hook, "__code__", None)
    return code is None or bool(code.co_names)


def postponed_components(job: Job) -> list[str]:
    """The encoders whose work the disk cache may hold, and which are therefore loaded only once they are needed."""
    args = job.args
    hook_may_read_them = does_something(job.recipe.add_trainable_parameters)
    if not args.disk_cache_dir or args.full_finetune or hook_may_read_them:
        return []
    trained = job.family.clip_names if args.train_text_encoder else ()
    present = component_names(args)
    names = [name for name in present if name.startswith("text_encoder") and name not in trained]
    decodes = generates_samples(args) or job.data.missing_class_images
    if "vae" in present and not (decodes or args.pretrained_vae_model_name_or_path):
        names.append("vae")
    return names


def load_base(job: Job) -> Family:
    """Load the base, and have it generate this process's share of the missing class images."""
    args = job.args
    accelerator = job.accelerator
    meter = job.recipe.memory_meter if args.dry_run or args.gpu_memory_gb else None
    memory = MemoryLog(meter, accelerator.device)
    dtype, class_image_dtype = loading_dtypes(args)
    missing = job.data.missing_class_images
    paths = list(missing)[accelerator.process_index :: accelerator.num_processes]
    accelerator.wait_for_everyone()  # all have counted before any generates

    postponed = postponed_components(job)
    family = load_family(args, job.family, class_image_dtype if paths else dtype, memory, postponed)
    if paths:
        own = {} if args.dry_run else {path: missing[path] for path in paths}
        with fitted_for_class_images(family, missing[paths[0]].prompt):
            generating = partial(generate_class_images, own, max(map(number_of, missing)), family)
            until_it_fits(family, None, SAMPLING, generating)
            del generating  # it would keep this family in memory beside the next
    if family.dtype != dtype:  # a cast would leave the weights rounded
        del family
        release_memory()
        family = load_family(args, job.family, dtype, memory, postponed)
    accelerator.wait_for_everyone()
    if not (args.dry_run or all(path.exists() for path in missing)):
        raise UserError("Some class images were generated on another machine. Put --class_data_dir on a shared disk.")
    if args.disk_cache_dir:
        record_encoders(family)
    describe_prediction(family)
    return family


def all_class_photos(job: Job) -> list[Photo]:
    """The class images, now that the missing ones have been generated."""
    data = job.data
    if job.args.dry_run:  # it has generated none, so a photo takes their place
        classes = unique(data.missing_class_images.values())
        return data.class_photos + [replace(data.photos[0], subject=its_class, caption="") for its_class in classes]
    return data.with_class_images(job.args).class_photos if data.missing_class_images else data.class_photos


def finish_model(model: TrainedModel, job: Job) -> None:
    """With the adapters in place: call the hook, load --init_lora, try the export, and apply the speed options."""
    args = job.args
    family = model.family
    add_training_adapter(family, job.training_adapter)
    job.recipe.add_trainable_parameters(model)
    model.collect_trainable()
    load_init_lora(model, job.init_lora)
    if not args.full_finetune:
        model.exported_names = try_export(model, job.recipe.export_files)

    if args.tuned_layers and not (args.compile or model.encoder_names):
        mark_modulation_layers(family.denoiser, family.modulation)
    set_swapping(family)
    set_checkpointing(family, args)
    if args.compile:
        compile_blocks(family.denoiser, args.compile_mode)
    elif args.tuned_layers:
        fuse_lora_layers(family.denoiser, family.dtype)
    if uses_cuda_graphs(args):
        for parameter in model.trainable().values():
            parameter.register_hook(torch.clone)  # a graph's next replay overwrites the gradient that it has given


def place_model(model: TrainedModel) -> None:
    """Bring the model to the device. Under a budget only what trains comes now, since the whole may not fit."""
    device = model.family.device
    if not memory_budget(model.args, device):
        model.place_on_device()
        return
    for parameter in model.trainable().values():
        parameter.data = parameter.to(device)
