"""LoKr in place of LoRA (Yeh et al. 2023), saved in peft's format, since diffusers' loaders take only LoRA.

accelerate launch -m examples.lokr --config data/demo.yaml --no_train_text_encoder
"""

import json

import torch
from peft import LoKrConfig

import train_dreambooth_lora as trainer


def before_load(args: trainer.Args) -> None:
    for flag in ("train_text_encoder", "full_finetune", "use_dora", "lora_dropout", "init_lora"):
        if getattr(args, flag):
            raise trainer.UserError(f"This example gives the denoiser a plain LoKr. Remove --{flag}.")


def add_adapters(model: trainer.TrainedModel, args: trainer.Args) -> None:
    torch.manual_seed(args.seed)
    denoiser = model.family.denoiser
    layers = trainer.find_targets(denoiser, args, type(model.family))
    denoiser.add_adapter(LoKrConfig(r=args.rank, alpha=args.lora_alpha, target_modules=layers))


def export_files(model: trainer.TrainedModel, weights: trainer.Tensors, step: int) -> dict[str, bytes]:
    part = model.family.denoiser_name
    tensors = {
        "base_model.model." + name.removeprefix(f"{part}.").replace(".default", ""): value
        for name, value in weights.items()
    }
    return {
        "adapter_model.safetensors": trainer.serialize(tensors, {"step": str(step)}, model.args),
        "adapter_config.json": json.dumps(model.lora_configs()[part], indent=2).encode(),
    }


def loading_the_result(run: trainer.Run, location: str) -> list[str]:
    """For the card and the closing lines. peft adds the adapter to the denoiser in place."""
    return ["import peft", f"peft.PeftModel.from_pretrained(pipe.{run.family.denoiser_name}, {location!r})"]


if __name__ == "__main__":
    trainer.before_load = before_load
    trainer.add_adapters = add_adapters
    trainer.export_files = export_files
    trainer.loading_the_result = loading_the_result
    trainer.cli()
