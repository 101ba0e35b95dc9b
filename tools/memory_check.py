"""The simulated device's memory beside a real GPU's, for a run whose figures are public.

    python tools/memory_check.py

That run is the plain LoRA of peft's benchmark (see likeness_curves.py), on an L40S: FLUX.2 klein base 4B in bf16, with
an fp32 LoRA of rank 32, at 512 px and batch 2, checkpointed. Its 14 encoded prompts and its DINOv2 stay on the GPU.
"""

import os

import diffusers
import simulated_device
import torch
import transformers
from simulated_device import METER

REAL_BETWEEN_STEPS = 8_889_635_072  # bytes allocated
REAL_RESERVED = 10_708_058_112  # at the peak, which includes what the allocator holds and cannot use
REAL_PARAMETERS = 3_913_883_136
SHAPE = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
TARGETS = r".*\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out|linear_in|linear_out|to_qkv_mlp_proj)"
BATCH = 2
PROMPTS = 14
TEXT_TOKENS = 512
PICTURE_TOKENS = 1024


def simulate() -> tuple[int, int]:
    """The bytes that are held after a step, and at its peak."""
    import peft

    device = torch.device(simulated_device.NAME)
    with torch.device("meta"):
        denoiser = diffusers.Flux2Transformer2DModel(guidance_embeds=False, **SHAPE).to(torch.bfloat16)
        model = peft.get_peft_model(denoiser, peft.LoraConfig(r=32, lora_alpha=32, target_modules=TARGETS))
        scorer = transformers.Dinov2Model(transformers.Dinov2Config(image_size=518))
    assert sum(weight.numel() for weight in model.parameters()) == REAL_PARAMETERS
    model.to_empty(device=device)
    scorer.to_empty(device=device)
    denoiser.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], foreach=True)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    prompts = zeros(PROMPTS, TEXT_TOKENS, SHAPE["joint_attention_dim"])
    for _ in range(2):  # the second has the optimizer's state beside it
        optimizer.zero_grad()
        METER.reset()
        noisy = zeros(BATCH, PICTURE_TOKENS, denoiser.config.in_channels)
        text = prompts[:BATCH].clone()
        places = {"img_ids": zeros(BATCH, PICTURE_TOKENS, 4), "txt_ids": zeros(BATCH, TEXT_TOKENS, 4)}
        prediction = model(hidden_states=noisy, encoder_hidden_states=text, timestep=zeros(BATCH), **places).sample
        prediction.float().square().mean().backward()
        optimizer.step()
    return METER.held, METER.peak


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # or importing bitsandbytes may fetch a kernel
    simulated_device.install()
    with simulated_device.without_values():
        held, peak = simulate()
    print("| | The L40S, GB | Simulated, GB | Error |")
    for title, real, own in (("Between steps", REAL_BETWEEN_STEPS, held), ("At the peak", REAL_RESERVED, peak)):
        print(f"| {title} | {real / 1e9:.2f} | {own / 1e9:.2f} | {own / real - 1:+.1%} |")


if __name__ == "__main__":
    main()
