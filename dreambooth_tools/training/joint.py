"""The optimizers of all parts, and the loss scaler, as one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.training.optimizers import OptimizerOptions, OptimizerSpec, is_schedule_free, make_optimizer
from dreambooth_tools.training.schedules import Plan

# From this step on: the factor that the fp16 loss scale grows by, and the steps between two growths.
SCALER_STAGES = {0: (2.0, 25), 500: (1.8, 50), 1000: (1.6, 50), 2000: (1.3, 100), 4000: (1.15, 100)}


class JointOptimizer:
    """The parts' optimizers as one, so that gradients are unscaled once, clipped together and skipped together."""

    def __init__(
        self, specs: dict[str, OptimizerSpec], parameters: dict[str, list[Tensor]], scaler: Any, schedules_scaler: bool
    ) -> None:
        """`specs` and `parameters` are by part."""
        self.specs = specs
        self.scaler = scaler
        self.schedules_scaler = schedules_scaler
        self.optimizers = {
            part: make_optimizer(spec.name, spec.settings, parameters[part]) for part, spec in specs.items()
        }
        self.schedule_free = [optimizer for optimizer in self.optimizers.values() if is_schedule_free(optimizer)]
        self.limit_norms: Callable[[], None] = lambda: None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Where the scaler finds the gradients."""
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    def set_rates(self, step: int) -> dict[str, float]:
        """Apply the schedules, and return each part's rate: for an adaptive optimizer, d times lr."""
        rates = {}
        for part, spec in self.specs.items():
            (group,) = self.optimizers[part].param_groups
            group["lr"] = spec.settings["lr"] * spec.schedule(step)
            rates[part] = float(group["lr"] * group.get("d", 1.0))
            if group.get("relative_step"):  # Adafactor's own (Shazeer and Stern 2018)
                rates[part] = min(1e-6 * (step + 1) if group["warmup_init"] else 1e-2, (step + 1) ** -0.5)
        if self.schedules_scaler:
            stage = max(start for start in SCALER_STAGES if start <= step)
            factor, interval = SCALER_STAGES[stage]
            self.scaler.set_growth_factor(factor)
            self.scaler.set_backoff_factor(1 / factor)
            self.scaler.set_growth_interval(interval)
        return rates

    def step(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.step()
        self.limit_norms()

    @contextmanager
    def weights_for_use(self) -> Iterator[None]:
        """Have the schedule-free optimizers put their average in the place of the weights that they train."""
        for optimizer in self.schedule_free:
            optimizer.eval()
        yield
        for optimizer in self.schedule_free:
            optimizer.train()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The state of the scaler, and that of each optimizer under a key that says which kind it is."""
        states = {f"{part}/{spec.name}": self.optimizers[part].state_dict() for part, spec in self.specs.items()}
        return states | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what was learnt, and keep this run's settings. An optimizer of another kind starts afresh."""
        for part, spec in self.specs.items():
            saved = state.get(f"{part}/{spec.name}")
            if not saved:
                continue
            optimizer = self.optimizers[part]
            (group,) = optimizer.param_groups
            arguments = inspect.signature(type(optimizer)).parameters.keys() - {"params"} | spec.settings.keys()
            settings = {key: value for key, value in group.items() if key in arguments}
            optimizer.load_state_dict(saved | {"param_groups": [group | saved["param_groups"][0] | settings]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def make_scaler(accelerator: Any, options: OptimizerOptions) -> Any:
    """The loss scaler, which is a no-op outside fp16. accelerate makes none on the CPU, where fp16 underflows too."""
    start = 2**17.5 if options.grad_scaler_schedule else 2.0**16
    scaler = torch.GradScaler(accelerator.device.type, start, enabled=accelerator.mixed_precision == "fp16")
    accelerator.scaler = scaler if scaler.is_enabled() else None  # `accelerator.backward` scales with it
    return scaler


def default_part(name: str, specs: dict[str, OptimizerSpec]) -> str:
    """The part whose optimizer has a parameter, unless that is optimised apart."""
    if name.startswith("text_encoder") and "text_encoder" in specs:
        return "text_encoder"
    return "denoiser" if "denoiser" in specs else "text_encoder"


def lora_plus_ratio(part: str, options: OptimizerOptions) -> float | None:
    """How much faster lora_B learns than lora_A (Hayou et al. 2024)."""
    own = options.text_encoder_lora_plus_ratio if part == "text_encoder" else None
    return own or options.lora_plus_ratio


def make_joint_optimizer(
    model: TrainedModel, specs: dict[str, OptimizerSpec], options: OptimizerOptions, plan: Plan, accelerator: Any
) -> JointOptimizer:
    """Share the model's parameters out among the parts, and give those that are optimised apart specs of their own."""
    trainable = model.trainable()
    part_of = {name: default_part(name, specs) for name in trainable}
    all_specs = dict(specs)
    for part, spec in specs.items():
        ratio = lora_plus_ratio(part, options)
        if ratio and not model.options.full_finetune:
            model.adapter.check_has_factors("lora_plus_ratio")
            all_specs[f"{part}_B"] = replace(spec, settings=spec.settings | {"lr": ratio * spec.settings["lr"]})
            part_of |= {name: f"{part}_B" for name in model.adapter.up_names if part_of.get(name) == part}
    for part, (members, own_settings) in model.optimised_apart.items():
        names = [name for name, parameter in trainable.items() if parameter in members]
        inherited = specs[default_part(names[0], specs)]
        settings = inherited.settings | own_settings
        if options.scale_lr and "lr" in own_settings:
            settings["lr"] *= plan.photos_per_step
        all_specs[part] = replace(inherited, settings=settings)
        part_of |= dict.fromkeys(names, part)

    parameters: dict[str, list[Tensor]] = {}
    for name, parameter in trainable.items():
        parameters.setdefault(part_of[name], []).append(parameter)
    used_specs = {part: spec for part, spec in all_specs.items() if part in parameters}
    scaler = make_scaler(accelerator, options)
    optimizer = JointOptimizer(used_specs, parameters, scaler, options.grad_scaler_schedule)
    if options.max_lora_norm and not model.options.full_finetune:
        model.adapter.check_has_factors("max_lora_norm")
        optimizer.limit_norms = partial(model.adapter.limit_norms, options.max_lora_norm)
    return optimizer
