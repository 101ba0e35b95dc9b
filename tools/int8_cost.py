"""The cosine between a LoRA's gradient under --quantize int8 and in bf16, on tiny random models and the miniatures.

    python tools/int8_cost.py [NAME...]

Real transformers have a few channels far larger than the rest, which coarsen the rounding of each token. Here one
input channel of each layer is enlarged, and its weights are reduced to match, so that the model stays the same.
The name "wide" is a random FLUX.1 of four blocks of width 1,024.
"""

# ruff: noqa: E402
import contextlib
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import tiny
import torch
from demo_judge import MINIATURES, PROMPT
from job_steps import in_place_of_the_loop
from torch import Tensor, nn

import train_dreambooth_lora as trainer
from dreambooth_tools.memory.int8 import quantize_layer
from dreambooth_tools.models.quantization import layers_to_quantize
from dreambooth_tools.utils import patches

OUTLIERS = (1, 16, 256)  # powers of two, which bf16 multiplies by exactly
WAYS = {"int8": {}, "unrotated": {"rotates": False}, "weight only": {"is_weight_only": True}}


def save_wide_flux(folder: Path) -> Path:
    torch.manual_seed(0)
    pipe = tiny.flux()
    shape = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 8, "attention_head_dim": 128}
    pipe.transformer = type(pipe.transformer).from_config(
        pipe.transformer.config, axes_dims_rope=(16, 56, 56), **shape
    )
    pipe.save_pretrained(folder / "wide")
    return folder / "wide"


def gradient(run: trainer.Run) -> Tensor:
    run.model.zero_grad()
    with patches.under_autocast(run.model.train(), run.accelerator):
        trainer.trial_pass(run, run.dataset.batch(0))
    return torch.cat([weight.grad.flatten() for weight in run.weights.parameters.values() if weight.grad is not None])


def add_outlier(layer: nn.Linear, factor: int) -> None:
    factors = torch.ones(layer.in_features, device=layer.weight.device)
    factors[0] = factor
    layer.weight.data = (layer.weight / factors).to(layer.weight.dtype)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * factors.to(inputs[0].dtype))


def cosine(base: Path, outlier: int, way: str = "int8") -> float:
    """For one batch of four, and an adapter that has moved from its start."""

    def compare(run: trainer.Run, *_: object) -> float:
        torch.manual_seed(0)
        for name, weight in run.weights.parameters.items():
            if "lora_B" in name:
                weight.data.normal_(std=0.01)
        expected = gradient(run)
        for name, layer in layers_to_quantize(run.family.denoiser).items():
            if "lora_" not in name:
                add_outlier(layer, outlier)
                quantize_layer(layer, run.family.device, **WAYS[way])
        return torch.cosine_similarity(gradient(run), expected, dim=0).item()

    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        words = ["--pretrained_model_name_or_path", base, "--instance_data_dir", ROOT / "data" / "subject"]
        words += ["--instance_prompt", PROMPT, "--resolution", 32, "--output_dir", output, "--max_train_steps", 1]
        words += ["--mixed_precision", "bf16", "--no_tuned_layers", "--seed", 0, "--report_to", "none"]
        words += ["--max_sequence_length", 64] if base.name == "wide" else []
        with in_place_of_the_loop(compare) as results:
            trainer.main(trainer.parse_args([str(word) for word in words]))
    return results[0]


def main() -> None:
    names = sys.argv[1:] or ["wide", *MINIATURES, *(name for name in tiny.PIPELINES if "deepfloyd" not in name)]
    print("| Model | Rounding | No outliers |", *(f"Of {factor} times |" for factor in OUTLIERS[1:]))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            base = Path(folder)
            if name in MINIATURES:
                base = MINIATURES[name].base
            elif name == "wide":
                base = save_wide_flux(base)
            else:
                tiny.save(name, base)
            for way in WAYS if name == "wide" else ["int8"]:
                cells = [f"{cosine(base, factor, way):.4f} |" for factor in OUTLIERS]
                print(f"| {name} | {way} |", *cells, flush=True)


if __name__ == "__main__":
    main()
