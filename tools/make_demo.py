"""Make the demo's files in data/: pretrain the miniature Stable Diffusion pipeline and draw the subject's pictures.

python tools/make_demo.py            # everything, in about half an hour on two cores
python tools/make_demo.py --pictures_only
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import demo_world as world
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from tqdm import trange
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

SEED = 0
SCENES = 40_000
VAE_STEPS = 2_500
UNET_STEPS = 6_000
TEXT_WIDTH = 64
TEXT_LENGTH = 20
# Snow and night are kept out of the subject's pictures, to show that it can be drawn somewhere new.
SUBJECT_PLACES = ("on the grass", "on the beach", "in the desert")


def make_tokenizer() -> CLIPTokenizer:
    """A CLIP tokenizer with one token for each word of the world; it spells out any other word."""
    letters = sorted(ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(letter + "</w>" for letter in letters)]
    merges: list[tuple[str, str]] = []

    def build() -> CLIPTokenizer:
        vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=TEXT_LENGTH)

    for word in world.WORDS:
        while len(pieces := build().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
            tokens.append(pieces[0] + pieces[1])
    return build()


def make_scenes(rng: random.Random) -> tuple[torch.Tensor, list[tuple[world.Thing, str]]]:
    """The pretraining pictures, as (N, 3, H, W) in [-1, 1], and what each shows."""
    facts = [(world.random_thing(rng), rng.choice(list(world.PLACES))) for _ in range(SCENES)]
    pictures = np.stack([np.asarray(world.draw(thing, place, rng)[0]) for thing, place in facts])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous() / 127.5 - 1, facts


def fit(name: str, model: torch.nn.Module, loss_fn: Callable[[], torch.Tensor], steps: int, rate: float) -> None:
    """Minimise a loss with AdamW under a one-cycle schedule."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.05, cycle_momentum=False)
    for _ in (bar := trange(steps, desc=name, mininterval=5)):
        loss = loss_fn()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=loss.item(), refresh=False)


def pretrain_vae(pixels: torch.Tensor) -> AutoencoderKL:
    """A VAE with 4x downsampling, whose scaled latents have unit variance."""
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 48),
        norm_num_groups=4,
        sample_size=world.SIZE,
        mid_block_add_attention=False,
    )

    def loss_fn() -> torch.Tensor:
        batch = pixels[torch.randint(len(pixels), (16,))]
        posterior = vae.encode(batch).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        return F.l1_loss(decoded, batch) + F.mse_loss(decoded, batch) + 1e-7 * posterior.kl().mean()

    fit("VAE", vae, loss_fn, VAE_STEPS, 3e-3)
    vae.requires_grad_(False)
    vae.register_to_config(scaling_factor=round(1 / vae.encode(pixels[:1000]).latent_dist.sample().std().item(), 4))
    return vae


def pretrain(rng: random.Random) -> StableDiffusionPipeline:
    """The VAE first; then the UNet and the text encoder together, with v-prediction."""
    pixels, facts = make_scenes(rng)
    vae = pretrain_vae(pixels)
    latents = torch.cat([vae.encode(part).latent_dist.sample() for part in pixels.split(250)])
    latents *= vae.config.scaling_factor

    tokenizer = make_tokenizer()
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=2 * TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=TEXT_LENGTH,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    unet = UNet2DConditionModel(
        sample_size=latents.shape[-1],
        block_out_channels=(48, 80),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.02,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )

    def loss_fn() -> torch.Tensor:
        rows = torch.randint(len(latents), (32,))
        shown = [facts[int(row)] for row in rows]
        # One caption in ten is empty, for classifier-free guidance.
        prompts = [world.caption(thing, place, rng) if rng.random() > 0.1 else "" for thing, place in shown]
        ids = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        clean, times = latents[rows], torch.randint(1000, (len(rows),))
        noise = torch.randn_like(clean)
        prediction = unet(scheduler.add_noise(clean, noise, times), times, text_encoder(ids)[0]).sample
        return F.mse_loss(prediction, scheduler.get_velocity(clean, noise, times))

    fit("UNet", torch.nn.ModuleList([unet, text_encoder]), loss_fn, UNET_STEPS, 2e-3)
    return StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def draw_subject(data: Path, rng: random.Random) -> None:
    """Five pictures to train on, with masks and some captions, three to hold out, and a second subject."""
    for folder, count in (("subject", 5), ("held_out", 3), ("second_subject", 5)):
        thing, identifier = (world.SECOND_SUBJECT, "zwx") if folder == "second_subject" else (world.SUBJECT, "sks")
        for index in range(count):
            place = SUBJECT_PLACES[index % len(SUBJECT_PLACES)]
            picture, mask = world.draw(thing, place, rng)
            path = data / folder / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
            if index < len(SUBJECT_PLACES):  # the others take the bare instance prompt
                path.with_suffix(".txt").write_text(f"a photo of {identifier} ball {place}\n")
            if folder == "subject":
                (data / "masks").mkdir(exist_ok=True)
                mask.save(data / "masks" / path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path(__file__).parent.parent / "data")
    parser.add_argument("--pictures_only", action="store_true", help="Draw the subject, and keep the base model.")
    args = parser.parse_args()
    draw_subject(args.output_dir, random.Random(SEED))
    if not args.pictures_only:
        torch.manual_seed(SEED)
        pretrain(random.Random(SEED)).save_pretrained(args.output_dir / "base")


if __name__ == "__main__":
    main()
