"""Edits that researchers make. Each function puts its edit into the script through `replace(name, value)`."""

import runpy
from contextlib import contextmanager

import peft
import torch
import torch.nn.functional as F
from runs import ROOT, trainer
from torch import nn

from dreambooth_tools.models.families.flux import Flux


def lora_layers(model):
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def lora_config(replace, **settings):
    """Other settings in `add_adapters`."""

    def add_adapters(model, args):
        torch.manual_seed(0)
        targets = trainer.find_targets(model.family.denoiser, args, type(model.family))
        usual = {"r": args.rank, "lora_alpha": args.lora_alpha, "target_modules": targets}
        model.family.denoiser.add_adapter(peft.LoraConfig(**usual | settings))

    replace("add_adapters", add_adapters)


def masked_ranks(replace, hook_name="add_trainable_parameters"):
    """As in T-LoRA (Soboleva et al. 2025), a hook on lora_A lets only the first ranks through."""

    def keep_two(layer, inputs, output):
        return output * (torch.arange(output.shape[-1], device=output.device) < 2)

    def add_hooks(holder):
        for layer in lora_layers(holder.family.denoiser).values():
            layer.lora_A["default"].register_forward_hook(keep_two)

    replace(hook_name, add_hooks)


def pixel_loss(replace):
    example = runpy.run_path(ROOT / "examples" / "pixel_loss.py")
    for name in ("encode_extras", "compute_loss"):
        replace(name, example[name])


class DepthFlux(Flux):
    """A depth map, through a layer of its own, is added to the picture's tokens."""

    @contextmanager
    def seeing(self, depth):
        def add(layer, inputs, output):
            tokens = self.denoiser.depth_layer(F.pixel_unshuffle(depth, 2).flatten(2).transpose(1, 2).to(self.dtype))
            return output + tokens.to(output.dtype)

        with self.denoiser.x_embedder.register_forward_hook(add):
            yield

    def predict(self, noisy, time, text, views):
        with self.seeing(F.adaptive_avg_pool2d(text["depth"], noisy.shape[-2:])):
            return super().predict(noisy, time, text, views)


class DrawnDepthFlux(DepthFlux):
    def draw(self, settings, sample):
        sides = [side // self.pipe.vae_scale_factor for side in (sample.height, sample.width)]
        with self.seeing(torch.ones(1, 1, *sides, device=self.device)):
            return super().draw(settings, sample)


def depth_input(replace, family):
    def add_layer(model):
        denoiser = model.family.denoiser
        denoiser.depth_layer = nn.Linear(4, denoiser.x_embedder.out_features, bias=False, dtype=model.family.dtype)
        nn.init.zeros_(denoiser.depth_layer.weight)
        model.optimise_apart("depth", denoiser.depth_layer.parameters(), lr=0.3)

    replace("FAMILIES", [*trainer.FAMILIES, family])
    replace("add_trainable_parameters", add_layer)
    replace("encode_extras", lambda family, view, pixels: {"depth": pixels.mean(dim=1, keepdim=True)})


def frozen_down(replace):
    """LoRA-FA (Zhang et al. 2023): lora_A stays as it began."""

    def freeze(model):
        for layer in lora_layers(model).values():
            layer.lora_A.requires_grad_(False)

    replace("add_trainable_parameters", freeze)


def rising_strength(replace):
    """A schedule of alpha, which a hook applies to the live layers."""

    def set_strength(run, *_):
        for layer in lora_layers(run.model).values():
            layer.scaling["default"] = 1.0 + run.progress.step

    replace("before_training", set_strength)
    replace("after_step", set_strength)


def aligned_features(replace):
    """As in REPA (Yu et al. 2025), a head that only the loss calls maps a layer's output to features of the photo."""
    seen, usual_loss, usual_extras = {}, trainer.compute_loss, trainer.encode_extras

    def add_head(model):
        layer = model.family.denoiser.transformer_blocks[0].attn.to_out[0]
        seen["head"] = model.head = nn.Linear(layer.out_features, 3)
        layer.register_forward_hook(lambda layer, inputs, output: seen.update(features=output.float().tanh()))

    def compute_loss(model, objective, batch):
        losses = usual_loss(model, objective, batch)
        distance = (seen["head"](seen["features"]).mean(dim=1) - batch.text["colour"]).square().mean(dim=1)
        batch.metrics["distance"] = distance
        return losses + distance

    replace("add_trainable_parameters", add_head)
    replace("encode_extras", lambda *given: usual_extras(*given) | {"colour": given[2].mean(dim=(2, 3))})
    replace("compute_loss", compute_loss)
