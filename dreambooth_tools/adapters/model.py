"""The one module that holds all that trains."""

import json
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.adapters.adapter import Adapter, AdapterOptions
from dreambooth_tools.adapters.layouts import parts_by_layer, with_true_magnitudes
from dreambooth_tools.adapters.lokr import add_lokr_like
from dreambooth_tools.adapters.reading import (
    EXTRA_PARAMETERS,
    adapted_layers,
    has_lokr,
    has_magnitudes,
    highest_rank,
    leave_out_weights,
)
from dreambooth_tools.data.views import Example
from dreambooth_tools.memory.swapping import move_model
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import has_trainable
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError, as_user_error


class TrainedModel(nn.Module):
    """All that trains, behind one `forward`, so that DDP, accumulation and autocast cover the text encoders too."""

    def __init__(self, family: Family, prompts: list[str]) -> None:
        super().__init__()
        patches.tolerate_old_torchao()  # before any adapter is added
        self.family = family
        self.args = family.args  # for the script's hooks
        self.options = AdapterOptions.of(family.args)
        self.prompts = prompts  # the triggers, for the files' headers
        self.encoder_names = list(family.clip_names) if self.options.train_text_encoder else []  # these run each step
        denoiser = family.trained_denoisers(family.args) if self.options.train_unet else []
        self.trained_names = denoiser + self.encoder_names  # these get an adapter
        self.adapter = Adapter(self)  # an empty one, until `collect_trainable`
        for name in (*family.denoiser_names(), *self.encoder_names):
            self.add_module(name, getattr(family.pipe, name))
        self.optimised_apart: dict[str, tuple[set[Tensor], dict[str, Any]]] = {}
        self.header: dict[str, str] = {}  # what the files say of the base and the training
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

    def beside_the_adapter(self) -> dict[str, nn.Parameter]:
        """What trains apart from the adapter: the base's own weights, or what a hook has attached."""
        return {name: value for name, value in self.trainable().items() if name not in self.adapter.parameters}

    def is_only_lora(self) -> bool:
        return self.adapter.is_lora and not self.beside_the_adapter()

    def optimise_apart(self, name: str, parameters: Iterable[Tensor], **settings: Any) -> None:
        """Give parameters an optimizer of their own, such as with lr=1e-3. Its rate is logged as <name>_lr."""
        self.optimised_apart[name] = set(parameters), settings

    def collect_trainable(self) -> None:
        """After the hook: an encoder in which anything trains runs at every step, and all that trains is fp32."""
        family = self.family
        if any(has_trainable(getattr(family.pipe, name)) for name in family.vae_names):
            raise UserError("The photos are encoded before the first step, so the VAE cannot train. Leave it frozen.")
        self.encoder_names = family.live_encoders()
        for name in self.encoder_names:
            self.add_module(name, getattr(family.pipe, name))
        if self.options.pre_compute_text_embeddings and self.encoder_names:
            raise UserError("--pre_compute_text_embeddings cannot be used while a text encoder trains. Remove it.")
        trainable = self.trainable()
        for name, (parameters, _) in self.optimised_apart.items():
            if not parameters or not parameters.issubset(trainable.values()):
                raise UserError(f"The parameters of {name!r} do not train. Attach and unfreeze them.")

        self.adapter = Adapter(self)
        in_half_precision = [name for name, value in self.beside_the_adapter().items() if value.dtype != torch.float32]
        for owner in {self.get_submodule(name.rpartition(".")[0]) for name in in_half_precision}:
            patches.cast_parameters_at_use(owner, family.dtype)
        for parameter in (*trainable.values(), *self.adapter.parameters.values()):  # a frozen half of it too
            parameter.data = parameter.float()

    def place_on_device(self) -> None:
        """Bring the model to the device, with whatever a hook has attached to it."""
        self.family.placement.to_device([self.family.placement.denoiser_name, *self.encoder_names])
        move_model(self, self.family.device, trained_too=True)

    def lora_configs(self) -> dict[str, dict[str, Any]]:
        """The PEFT config of each trained component, as JSON would hold it."""
        configs = {name: config.to_dict() for name, config in self.adapter.configs().items()}
        for config in configs.values():
            config["base_model_name_or_path"] = None  # peft notes the folder that an encoder was loaded from
        return json.loads(json.dumps(configs, default=sorted))

    def load_lora(self, tensors: Tensors) -> None:
        """Copy in a LoRA that has been read. The layers and ranks that it lacks stay as they are."""
        adapter = self.adapter
        parameters = self.trainable() | adapter.parameters
        names = {adapter.key_of(name): name for name in parameters}
        scales = adapter.scales()
        tensors = with_true_magnitudes(tensors, self.family.pipe)
        tensors = {key: value for key, value in tensors.items() if not key.endswith(".lokr_rows")}
        unused = [key for key in tensors if key not in names and not re.search(r"\.(lora|lokr)_", key)]
        if unused:
            problem = f"--init_lora comes with weights in {EXTRA_PARAMETERS} that no hook of this run trains"
            leave_out_weights(unused, problem, "Run the program that trained them", self.options)

        for key in [key for key in tensors if key not in unused]:
            if key not in names:
                flags = "--adapter, --lora_layers, --lora_blocks, --no_use_dora, --no_train_unet and the like"
                raise UserError(f"--init_lora has {key}, which this run does not train. Leave out {flags}.")
            value = tensors[key].float()
            target = parameters[names[key]].data
            if ".lora_A." in key:
                target = target[: len(value)]
            elif ".lora_B." in key:
                target = target[:, : value.shape[1]]
            if names[key] in adapter.up_names:
                value = value / scales[adapter.layer_of[names[key]]]
            if value.shape != target.shape:
                raise UserError(
                    f"--init_lora has {key} as {tuple(value.shape)}. Use the --rank and base that made it."
                )
            target.copy_(value)

    def add_lora_like(self, lora: Tensors) -> None:
        """For sampling: add layers that can hold a LoRA which has been read, at its highest rank."""
        from peft import LoraConfig

        if has_lokr(lora):
            layers = parts_by_layer(lora)
            for name in self.trained_names:
                own = [layer for layer in layers if layer.startswith(f"{name}.")]
                if own:
                    paths = {re.sub(r"^\w+\.(text_model\.)?", "", layer): layers[layer] for layer in own}
                    add_lokr_like(self.get_submodule(name), paths)
            self.collect_trainable()
            return
        in_denoiser, in_encoders = adapted_layers(lora, type(self.family))
        rank = highest_rank(lora)
        for name in self.trained_names:
            component: Any = self.get_submodule(name)
            targets = sorted(in_encoders if name in self.encoder_names else in_denoiser)
            with as_user_error("The LoRA has other layers than this base", "Check --pretrained_model_name_or_path."):
                config = LoraConfig(r=rank, lora_alpha=rank, use_dora=has_magnitudes(lora), target_modules=targets)
                component.add_adapter(config)
        self.collect_trainable()
