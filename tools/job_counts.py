"""Count the arithmetic and the copies of a whole job on the simulated device, without values, and print them as JSON.

    python tools/job_counts.py FLAG...

One step of each kind is counted, and one call of the denoiser for each size of sample. The job is the sum of those
over its own order of steps. A product in int8 counts half. Encoding and fitting, before the first step, are left out.
"""

import json
import math
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import simulated_device  # noqa: E402
import torch  # noqa: E402
from job_steps import in_place_of_the_loop, kinds_of_steps  # noqa: E402
from simulated_device import METER  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import train_dreambooth_lora as trainer  # noqa: E402
from dreambooth_tools.training.steps import SaveOnSignal  # noqa: E402
from dreambooth_tools.utils import patches  # noqa: E402


class Arithmetic(TorchDispatchMode):
    """Counts the operations of matrix products and convolutions, and those of attention apart."""

    def __init__(self) -> None:
        super().__init__()
        self.products = 0
        self.attention = 0

    @property
    def total(self) -> int:
        return self.products + self.attention

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in ("mm", "bmm"):
            self.products += 2 * result.numel() * args[0].shape[-1]
        elif name == "_int_mm":
            self.products += result.numel() * args[0].shape[-1]
        elif name in ("addmm", "addmm_", "baddbmm"):
            self.products += 2 * result.numel() * args[1].shape[-1]
        elif name == "convolution":
            is_transposed = args[6]
            self.products += 2 * (args[0] if is_transposed else result).numel() * math.prod(args[1].shape[1:])
        elif name == "convolution_backward":
            self.products += 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
        elif "scaled_dot_product" in name:  # two products forward; five backward, which redoes the scores
            query, key = args[1:3] if "backward" in name else args[:2]
            self.attention += (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
        return result


def weights_on_device(run: trainer.Run) -> set[torch.Tensor]:
    return {weight for weight in run.family.denoiser.parameters() if not weight.is_cpu}


def size_of(weights: set[torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def count_steps(run: trainer.Run, signals: SaveOnSignal) -> dict[str, float]:
    """The mean step. What a step copies depends on the weights that the step before has left on the device."""
    kinds, step_of = kinds_of_steps(run, signals)
    operations = {}
    copied = {}  # after a step of its own kind
    left = {}
    for kind, step in step_of.items():
        before = weights_on_device(run)
        METER.reset()
        with Arithmetic() as work:
            step()
        operations[kind] = work.total
        left[kind] = weights_on_device(run)
        copied[kind] = METER.copied_in - size_of(left[kind] - before)
    changes = Counter(pairwise([kinds[0], *kinds]))
    total = sum(count * (copied[now] + size_of(left[now] - left[last])) for (last, now), count in changes.items())
    return {"steps": len(kinds), "step": fmean(operations[kind] for kind in kinds), "copied": total / len(kinds)}


@torch.no_grad()
def count_picture(run: trainer.Run, sample: trainer.Sample) -> int:
    """The denoiser runs once, and counts as often as the pipeline calls it."""
    denoiser = run.family.denoiser
    calls = []
    with Arithmetic() as work, patches.repeating_first_output(denoiser):
        forward = denoiser.forward

        def counted(*args: Any, **kwargs: Any) -> Any:
            before = work.total
            output = forward(*args, **kwargs)
            calls.append(work.total - before)
            return output

        with mock.patch.object(denoiser, "forward", counted):
            run.sampler.draw_batch(sample, seeds=[0], first=0)
    return work.total + calls[0] * (len(calls) - 1)


@torch.no_grad()
def count_plain_step(run: trainer.Run, side: int, text_tokens: int | None) -> float:
    """A checkpointed step without any saving: each product thrice, and attention twice forward and once backward."""
    example = run.cache.largest_examples[-1]
    batch = trainer.collate_fn([example], {}, run.cache, run.objective)
    rows = batch.latents.shape[2] * side // example.view.size[0]
    noisy = batch.latents.new_zeros(1, batch.latents.shape[1], rows, rows)
    text = dict(batch.text)
    if text_tokens:
        text["prompt_embeds"] = text["prompt_embeds"][:, :text_tokens]
    with Arithmetic() as work, patches.under_autocast(run.model, run.accelerator), trainer.lora_strength(run.model, 0):
        run.model(noisy, batch.time, text, batch.examples)
    return 3 * work.products + 4.5 * work.attention


def count_peer(run: trainer.Run, sample: trainer.Sample, job: dict[str, Any]) -> float:
    step = fmean(count_plain_step(run, side, job.get("text_tokens")) for side in job["sides"])
    total = job["examples"] * step
    if job["pictures"]:
        side = max(job["sides"])
        steps = min(job["sampling_steps"], run.args.validation_inference_steps)  # a distilled base has fewer
        total += job["pictures"] * count_picture(run, replace(sample, height=side, width=side, steps=steps))
    return total


def count_job(run: trainer.Run, validation: trainer.Validation, signals: SaveOnSignal, peers: Any) -> dict[str, Any]:
    figures: dict[str, Any] = count_steps(run, signals)
    run.model.eval()
    validations = sum(validation.is_due(step) for step in range(figures["steps"] + 1))
    figures["pictures"] = validations * len(validation.samples) * run.args.num_validation_images
    figures["samples"] = figures["pictures"] * count_picture(run, validation.samples[0])
    figures["peers"] = {name: count_peer(run, validation.samples[0], job) for name, job in peers.items()}
    return figures


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    peers = json.loads(sys.argv.pop(1).partition("=")[2]) if sys.argv[1].startswith("--peers=") else {}
    simulated_device.install()
    METER.has_values = False
    with in_place_of_the_loop(partial(count_job, peers=peers)) as results:
        trainer.main(trainer.parse_args())
    print(json.dumps(results[0]))


if __name__ == "__main__":
    main()
