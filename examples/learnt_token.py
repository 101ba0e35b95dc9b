"""Pivotal tuning for SD 1 and 2: learn a new token's embedding beside the LoRA.

accelerate launch -m examples.learnt_token --config data/demo.yaml --token sks --token_like ball
"""

import torch
from torch import Tensor, nn

import train_dreambooth_lora as trainer

export_lora_files, loading_the_lora = trainer.export_files, trainer.loading_the_result


def add_flags(parser: trainer.Parser) -> None:
    add = parser.section("Learnt token", resume="refuse")
    add("--token", str, "<subject>", "The new token. Use it in the prompts and captions.")
    add("--token_like", str, "object", "A word that the token starts out as.")
    add("--token_lr", trainer.POSITIVE, 5e-3, "The token's rate.", resume="report")


def add_trainable_parameters(model: trainer.TrainedModel) -> None:
    args, pipe = model.args, model.family.pipe
    if not isinstance(model.family, trainer.StableDiffusion):
        raise trainer.UserError("This example has one text encoder. Give an SD 1 or SD 2 base.")
    like = pipe.tokenizer.encode(args.token_like, add_special_tokens=False)
    if not pipe.tokenizer.add_tokens(args.token):
        raise trainer.UserError(f"--token {args.token} is in the vocabulary already. Choose another.")
    token_id = pipe.tokenizer.convert_tokens_to_ids(args.token)
    table = pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer), mean_resizing=False).requires_grad_(False)

    # One vector trains, in place of its row of the table. The encoder then runs at every step.
    table.learnt = nn.Parameter(table.weight[like].mean(dim=0))
    model.optimise_apart("token", [table.learnt], lr=args.token_lr, weight_decay=0.0)

    def put_in(table: nn.Module, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        return torch.where(inputs[0][..., None] == token_id, table.get_parameter("learnt").to(rows.dtype), rows)

    table.register_forward_hook(put_in)


def export_files(model: trainer.TrainedModel, weights: trainer.Tensors, step: int) -> dict[str, bytes]:
    (name,) = (name for name in weights if name.endswith(".learnt"))
    files = export_lora_files(model, {key: value for key, value in weights.items() if key != name}, step)
    return files | {"token.safetensors": trainer.serialize({model.args.token: weights[name]}, {}, model.args)}


def loading_the_result(run: trainer.Run, location: str) -> list[str]:
    token = f"pipe.load_textual_inversion({location!r}, weight_name='token.safetensors')"
    return [token, *loading_the_lora(run, location)]


if __name__ == "__main__":
    trainer.add_flags = add_flags
    trainer.add_trainable_parameters = add_trainable_parameters
    trainer.export_files = export_files
    trainer.loading_the_result = loading_the_result
    trainer.cli()
