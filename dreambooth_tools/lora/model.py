"""The one module that holds all that trains."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.views import Example
from dreambooth_tools.families.base import Family, has_trainable
from dreambooth_tools.lora.layers import is_lora
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.speed.moving import move_model


def add_flags(parser: Parser) -> None:
    add = parser.section("What trains", resume="refuse")
    add(
        "--train_unet",
        bool,
        True,
        "Train the denoiser, be it a UNet or a transformer.",
        needs=["train_text_encoder"],
    )
    add(
        "--full_finetune",
        bool,
        False,
        "Train the weights themselves, and save a whole pipeline.",
        refused={"could overwrite its base. Choose another --output_dir": writes_over_base},
    )


def writes_over_base(args: Args) -> bool:
    output = Path(args.output_dir).resolve()
    base = Path(args.pretrained_model_name_or_path).resolve()
    is_a_component = base.parent == output and base.is_dir()
    return args.full_finetune and (output.is_relative_to(base) or is_a_component)


class TrainedModel(nn.Module):
    """All that trains, behind one `forward`, so that DDP, accumulation and autocast cover the text encoders too."""

    def __init__(self, args: Args, family: Family, prompts: list[str]) -> None:
        super().__init__()
        patches.tolerate_old_torchao()  # before any adapter is added
        self.args = args
        self.family = family
        self.prompts = prompts  # the triggers, for the files' headers
        self.encoder_names = list(family.clip_names) if args.train_text_encoder else []  # these run at every step
        denoiser = [family.denoiser_name] if args.train_unet else []
        self.trained_names = denoiser + self.encoder_names  # these get an adapter
        for name in (family.denoiser_name, *self.encoder_names):
            self.add_module(name, getattr(family.pipe, name))
        self.optimised_apart: dict[str, tuple[set[Tensor], dict[str, Any]]] = {}
        self.exported_names: list[str] = []  # of the files that the trial export gave

    def forward(self, noisy: Tensor, time: Tensor, text: Tensors, examples: list[Example]) -> Tensor:
        prompts = [self.family.prompt_key(example.prompt, example.view.references) for example in examples]
        views = [example.view for example in examples]
        text = self.encode(prompts, text)
        return self.family.predict(noisy.to(self.family.dtype), time, text, views).float()

    def encode(self, prompts: list[Any], frozen: Tensors) -> Tensors:
        """The text that the denoiser gets: the frozen encoding, with the part of the live encoders made anew."""
        if not self.encoder_names:
            return frozen
        if set(self.encoder_names) == set(self.family.clip_names):
            return frozen | self.family.encode_with_trained_clip(prompts, frozen)
        return frozen | self.family.batch_text([self.family.encode_key(prompt) for prompt in prompts])

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that learn, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def trains_base_weights(self) -> bool:
        """Whether anything trains that is not a LoRA."""
        return not all(is_lora(name) for name in self.trainable())

    def optimise_apart(self, name: str, parameters: Iterable[Tensor], **settings: Any) -> None:
        """Give parameters an optimizer of their own, such as with lr=1e-3. Its rate is logged as <name>_lr."""
        self.optimised_apart[name] = set(parameters), settings

    def collect_trainable(self) -> None:
        """After the hook: an encoder in which anything trains runs at every step, and all that trains is fp32."""
        from diffusers.training_utils import cast_training_params

        family = self.family
        if any(has_trainable(getattr(family.pipe, name)) for name in family.vae_names):
            raise UserError("The VAE has no part in the loss, so it cannot train. Leave it frozen.")
        self.encoder_names = family.live_encoders()
        for name in self.encoder_names:
            self.add_module(name, getattr(family.pipe, name))
        if self.args.pre_compute_text_embeddings and self.encoder_names:
            raise UserError("--pre_compute_text_embeddings cannot be used while a text encoder trains. Remove it.")
        trainable = self.trainable()
        for name, (parameters, _) in self.optimised_apart.items():
            if not parameters or not parameters.issubset(trainable.values()):
                raise UserError(f"The parameters of {name!r} do not train. Attach and unfreeze them.")

        in_half_precision = [name for name, value in trainable.items() if value.dtype != torch.float32]
        owners = {self.get_submodule(name.rpartition(".")[0]) for name in in_half_precision if not is_lora(name)}
        for owner in owners:
            patches.cast_parameters_at_use(owner, family.dtype)
        cast_training_params(self, torch.float32)

    def place_on_device(self) -> None:
        """Bring the model to the device, with whatever a hook has attached to it."""
        self.family.placement.to_device([self.family.denoiser_name, *self.encoder_names])
        move_model(self, self.family.device, trained_too=True)

    def lora_configs(self) -> dict[str, dict[str, Any]]:
        """The PEFT config of each trained component, as JSON would hold it."""
        configs = {name: getattr(self, name).peft_config["default"].to_dict() for name in self.trained_names}
        for config in configs.values():
            config["base_model_name_or_path"] = None  # peft notes the folder that an encoder was loaded from
        return json.loads(json.dumps(configs, default=sorted))
