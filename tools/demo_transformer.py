"""The second miniature: Z-Image's architecture, a flow-matching transformer under a frozen language model."""

import random

import demo_world as world
import torch
import torch.nn.functional as F
from demo_pretraining import adamw, encode_scenes, fit, make_scenes, sample_prompts
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, ZImagePipeline, ZImageTransformer2DModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3Model

SCENES = {world.SIZE: 12_000, world.LARGE_SIZE: 12_000}
STEPS = 4_000
TEXT_WIDTH = 64
SHIFT = 2.0
CHAT = "<|endoftext|>{{ messages[0].content }}<|endoftext|>"


def make_tokenizer() -> Qwen2Tokenizer:
    """One token for each word of the world; it spells out any other word."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    merges: list[tuple[str, str]] = []

    def build() -> Qwen2Tokenizer:
        vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        return Qwen2Tokenizer(vocab=vocab, merges=merges, chat_template=CHAT)

    for word in [*(f" {word}" for word in world.WORDS), *world.WORDS]:
        while len(pieces := build().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
            tokens.append(pieces[0] + pieces[1])
    return build()


def make_text_encoder(vocabulary: int) -> Qwen3Model:
    """It never trains. Its random weights give each token a vector of its own, tinted by the words before it."""
    config = Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=TEXT_WIDTH,
        intermediate_size=TEXT_WIDTH,
        num_hidden_layers=2,  # the pipeline reads the last but one
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        initializer_range=0.1,
    )
    encoder = Qwen3Model(config)
    torch.nn.init.normal_(encoder.embed_tokens.weight)
    return encoder.eval().requires_grad_(False)


def make_transformer() -> ZImageTransformer2DModel:
    transformer = ZImageTransformer2DModel(
        in_channels=4,
        dim=96,
        n_layers=4,
        n_refiner_layers=1,
        n_heads=4,
        n_kv_heads=4,
        cap_feat_dim=TEXT_WIDTH,
        axes_dims=[8, 8, 8],
        axes_lens=[640, 32, 32],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token, std=0.1)
    return transformer


def make_optimizers(transformer: ZImageTransformer2DModel) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices, which it trains in fewer steps than AdamW does."""
    parameters = dict(transformer.named_parameters())
    matrices = {name for name in parameters if ".to_" in name or ".feed_forward." in name}
    muon = torch.optim.Muon([parameters[name] for name in sorted(matrices)], 4e-3, adjust_lr_fn="match_rms_adamw")
    return [muon, adamw([value for name, value in parameters.items() if name not in matrices], 2e-3)]


def pretrain(vae: AutoencoderKL, rng: random.Random) -> ZImagePipeline:
    """The transformer alone, at two sizes in turn, in the latents of the first miniature's VAE."""
    scenes = []
    for size, count in SCENES.items():
        pixels, facts = make_scenes(count, size, rng)
        scenes.append((encode_scenes(pixels, vae), facts))
    tokenizer = make_tokenizer()
    text_encoder = make_text_encoder(len(tokenizer))
    transformer = make_transformer()

    def encode(prompts: list[str]) -> list[torch.Tensor]:
        chats = [CHAT.replace("{{ messages[0].content }}", prompt) for prompt in prompts]
        tokens = tokenizer(chats, padding=True, return_tensors="pt")
        states = text_encoder(**tokens, output_hidden_states=True).hidden_states[-2]
        return [row[mask.bool()] for row, mask in zip(states, tokens.attention_mask, strict=True)]

    def loss_fn() -> torch.Tensor:
        latents, facts = rng.choice(scenes)
        rows = torch.randint(len(latents), (24,))
        clean = latents[rows]
        noise = torch.randn_like(clean)
        times = torch.rand(len(rows))
        times = SHIFT * times / (1 + (SHIFT - 1) * times)
        noisy = torch.lerp(clean, noise, times.view(-1, 1, 1, 1))
        output = transformer(list(noisy.unsqueeze(2)), 1 - times, encode(sample_prompts(facts, rows, rng))).sample
        return F.mse_loss(-torch.stack(output).squeeze(2), noise - clean)

    fit("Transformer", make_optimizers(transformer), loss_fn, STEPS)
    vae.register_to_config(shift_factor=0.0, _name_or_path=None)
    pipe = ZImagePipeline(FlowMatchEulerDiscreteScheduler(shift=SHIFT), vae, text_encoder, tokenizer, transformer)
    pipe.register_to_config(_resolutions=list(SCENES))
    return pipe
