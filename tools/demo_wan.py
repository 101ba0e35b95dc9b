"""The third miniature: Wan's architecture, pretrained on clips whose object moves, and on their single frames."""

import random
import string
from collections.abc import Callable

import demo_world as world
import numpy as np
import torch
import torch.nn.functional as F
from demo_pretraining import Facts, adamw, fit, sample_prompts
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch.nn.utils import parametrize
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

CLIPS = 8_000
VAE_STEPS = 2_000
STEPS = 8_000
CHANNELS = 16
TEXT_WIDTH = 64
TEXT_LENGTH = 24  # Wan attends to the padding, so every run on this base needs this --max_sequence_length
SHIFT = 3.0


def any_thing(rng: random.Random) -> world.Thing:
    """For the VAE, which like a real one must render colours that the transformer has never seen together."""
    colour, mark_colour = rng.sample(list(world.COLOURS), 2)
    return world.Thing(rng.choice(world.SHAPES), colour, rng.choice(world.MARKS), mark_colour)


def make_clips(choose: Callable[[random.Random], world.Thing], rng: random.Random) -> tuple[torch.Tensor, Facts]:
    """As bytes of (clips, 3, frames, height, width), and what each shows."""
    facts = [(choose(rng), rng.choice(list(world.PLACES))) for _ in range(CLIPS)]
    clips = np.array([[np.asarray(frame) for frame in world.draw_clip(*fact, rng)] for fact in facts])
    return torch.from_numpy(clips).permute(0, 4, 1, 2, 3).contiguous(), facts


def random_frames(clips: torch.Tensor) -> torch.Tensor:
    """One of each clip, as a clip of its own."""
    return clips[torch.arange(len(clips)), :, torch.randint(world.FRAMES, (len(clips),))].unsqueeze(2)


def with_muon(model: torch.nn.Module, matrices: list[torch.Tensor]) -> list[torch.optim.Optimizer]:
    rest = [parameter for parameter in model.parameters() if not any(parameter is each for each in matrices)]
    return [torch.optim.Muon(matrices, 4e-3, adjust_lr_fn="match_rms_adamw"), adamw(rest, 2e-3)]


class AsMatrix(torch.nn.Module):
    """Keeps a convolution's weight as the matrix that Muon needs."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.view(self.shape)

    def right_inverse(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.flatten(1).clone()


def pretrain_vae(clips: torch.Tensor) -> AutoencoderKLWan:
    """Of Wan 2.2's design, whose shortcuts let it learn soon. It shrinks each side by 8, and time by 4."""
    vae = AutoencoderKLWan(
        base_dim=24,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=8,
    )

    def error_of(latents: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
        """The noise keeps the decoder calm about the transformer's errors."""
        decoded = vae.decode(latents + 0.15 * torch.randn_like(latents)).sample
        return F.l1_loss(decoded, pixels) + F.mse_loss(decoded, pixels) + 0.01 * latents.square().mean()

    def loss_fn() -> torch.Tensor:
        """Four frames are encoded much as their third is alone, so that a picture's latents resemble a clip's."""
        batch = clips[torch.randint(len(clips), (3,))] / 127.5 - 1
        stills = batch[:, :, 3::4].transpose(1, 2).flatten(0, 1).unsqueeze(2)
        of_clips, of_stills = (vae.encode(each).latent_dist.mean for each in (batch, stills))
        unlike = F.mse_loss(of_clips[:, :, 1:].transpose(1, 2).flatten(0, 1).unsqueeze(2), of_stills)
        return error_of(of_clips, batch) + 0.5 * error_of(of_stills, stills) + 0.2 * unlike

    convolutions = [layer for layer in vae.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d)]
    for layer in convolutions:
        parametrize.register_parametrization(layer, "weight", AsMatrix(layer.weight.shape))
    fit("VAE", with_muon(vae, [weight for weight in vae.parameters() if weight.ndim == 2]), loss_fn, VAE_STEPS)
    for layer in convolutions:
        parametrize.remove_parametrizations(layer, "weight")
    vae.requires_grad_(False)
    vae.quant_conv.weight[CHANNELS:] = 0  # the posterior's deviation, which was not trained, is next to none
    vae.quant_conv.bias[CHANNELS:] = -20
    latents = vae.encode(clips[:500] / 127.5 - 1).latent_dist.mean
    means, deviations = (each(latents, dim=(0, 2, 3, 4)) for each in (torch.mean, torch.std))
    vae.register_to_config(latents_mean=means.tolist(), latents_std=deviations.tolist())
    return vae


def encode_clips(clips: torch.Tensor, vae: AutoencoderKLWan) -> torch.Tensor:
    latents = torch.cat([vae.encode(part / 127.5 - 1).latent_dist.mean for part in clips.split(50)])
    shift, spread = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
    return (latents - shift) / spread


def make_tokenizer() -> T5Tokenizer:
    """One token for each word of the world; it spells out any other word."""
    words = sorted({f"▁{word}" for word in world.WORDS})
    pieces = ["<pad>", "</s>", "<unk>", "▁", ",", *string.ascii_lowercase, *words]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def make_text_encoder(vocabulary: int) -> UMT5EncoderModel:
    """It never trains. Its random weights give each token a vector of its own, tinted by the words near it."""
    config = UMT5Config(vocab_size=vocabulary, d_model=TEXT_WIDTH, d_kv=16, d_ff=TEXT_WIDTH, num_layers=1, num_heads=4)
    encoder = UMT5EncoderModel(config).eval().requires_grad_(False)
    nearness = encoder.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    nearness[[1, 17]] += 4  # the buckets of the word before and the word after, so that a colour keeps to its noun
    return encoder


def pretrain_transformer(pipe: WanPipeline, clips: torch.Tensor, facts: Facts, rng: random.Random) -> None:
    """Clips and single frames in turn, as Wan itself was trained."""
    kinds = [encode_clips(each, pipe.vae) for each in (clips, random_frames(clips))]

    def loss_fn() -> torch.Tensor:
        latents = rng.choices(kinds, weights=[3, 2])[0]
        rows = torch.randint(len(latents), (24,))
        clean = latents[rows]
        noise = torch.randn_like(clean)
        times = (1.3 * torch.randn(len(rows))).sigmoid()
        times = SHIFT * times / (1 + (SHIFT - 1) * times)
        noisy = torch.lerp(clean, noise, times.view(-1, 1, 1, 1, 1))
        prompts = sample_prompts(facts, rows, rng, filler_share=0.1)
        text, _ = pipe.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=TEXT_LENGTH)
        return F.mse_loss(pipe.transformer(noisy, 1000 * times, text).sample, noise - clean)

    matrices = [weight for weight in pipe.transformer.blocks.parameters() if weight.ndim == 2]
    fit("Transformer", with_muon(pipe.transformer, matrices), loss_fn, STEPS)


def make_pipeline(vae: AutoencoderKLWan) -> WanPipeline:
    tokenizer = make_tokenizer()
    transformer = WanTransformer3DModel(
        patch_size=(1, 1, 1),
        num_attention_heads=4,
        attention_head_dim=24,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=256,
        num_layers=5,
        rope_max_seq_len=64,
    )
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SHIFT)
    pipe = WanPipeline(tokenizer, make_text_encoder(len(tokenizer)), vae, scheduler, transformer)
    pipe.register_to_config(_resolutions=[world.SIZE])
    return pipe


def pretrain(rng: random.Random) -> WanPipeline:
    pipe = make_pipeline(pretrain_vae(make_clips(any_thing, rng)[0]))
    pretrain_transformer(pipe, *make_clips(world.random_thing, rng), rng)
    return pipe
