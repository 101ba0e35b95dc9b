"""The first miniature: Stable Diffusion's architecture."""

import random

import demo_world as world
import torch
import torch.nn.functional as F
from demo_pretraining import adamw, encode_scenes, fit, make_scenes, pretrain_vae, sample_prompts
from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

SCENES = 40_000
STEPS = 6_000
TEXT_WIDTH = 64
TEXT_LENGTH = 20
FILLER_SHARE = 0.4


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


def pretrain(rng: random.Random) -> StableDiffusionPipeline:
    """The VAE first; then the UNet and the text encoder together, with v-prediction."""
    pixels, facts = make_scenes(SCENES, world.SIZE, rng)
    vae = pretrain_vae(pixels)
    latents = encode_scenes(pixels, vae)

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
        prompts = sample_prompts(facts, rows, rng, FILLER_SHARE)
        ids = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        clean, times = latents[rows], torch.randint(1000, (len(rows),))
        noise = torch.randn_like(clean)
        prediction = unet(scheduler.add_noise(clean, noise, times), times, text_encoder(ids)[0]).sample
        return F.mse_loss(prediction, scheduler.get_velocity(clean, noise, times))

    fit("UNet", [adamw([*unet.parameters(), *text_encoder.parameters()], 2e-3)], loss_fn, STEPS)
    return StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
