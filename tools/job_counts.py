"""Count the work of a whole job on the simulated device, without values, and print it as JSON.

    python tools/job_counts.py FLAG...

One step of each kind is counted, and one call of the denoiser for each batch of samples. The job is the sum of those
over its own order of steps: in full, and as it ends where the likeness follows a real plain LoRA's. A product in int8
counts half. The optimizer, the clipping and the scorer are left out, and so are encoding and fitting before step 1.
"""

import functools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from counts import Work  # noqa: E402
from job_steps import in_place_of_the_loop, kinds_of_steps  # noqa: E402
from likeness_curves import YARDSTICK, read_curves  # noqa: E402
from simulated_device import METER  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import train_dreambooth_lora as trainer  # noqa: E402
from dreambooth_tools.sampling.clips import as_short_clip  # noqa: E402
from dreambooth_tools.training.passes import kind_of  # noqa: E402
from dreambooth_tools.training.state import Progress  # noqa: E402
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
    return {weight for denoiser in run.family.denoisers for weight in denoiser.parameters() if not weight.is_cpu}


def size_of(weights: set[torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


@contextmanager
def counting() -> Iterator[Callable[[], Counter[str]]]:
    """Yields the function that gives the operations, the bytes of traffic and the kernel launches so far."""
    arithmetic = Arithmetic()
    work = Work()
    clip = torch.nn.utils.clip_grad_norm_

    def clip_uncounted(*args: Any) -> Any:
        work.is_paused = True  # for the rest of the step
        return clip(*args)

    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", clip_uncounted), arithmetic, work:
        yield lambda: Counter(operations=arithmetic.total, traffic=work.traffic, launches=work.kernels.total())


def times(counts: Counter[str], factor: int) -> Counter[str]:
    return Counter({name: factor * count for name, count in counts.items()})


class StepCounts:
    """The work of each kind of step. What a step copies depends on the weights that the one before has left."""

    def __init__(self, run: trainer.Run, signals: SaveOnSignal) -> None:
        self.work = {}
        self.copied = {}  # after a step of its own kind
        self.left = {}
        for kind, step in kinds_of_steps(run, signals)[1].items():
            before = weights_on_device(run)
            METER.reset()
            with counting() as counts:
                step()
            self.work[kind] = counts()
            self.left[kind] = weights_on_device(run)
            self.copied[kind] = METER.copied_in - size_of(self.left[kind] - before)

    def of_all_steps(self, run: trainer.Run) -> Counter[str]:
        """From the first step to the last of the run's plan."""
        kinds = [kind_of(batch, run) for batch in run.dataset.remaining_batches(Progress(), run.plan)]
        total = Counter(steps=len(kinds))
        for (last, now), count in Counter(pairwise([kinds[0], *kinds])).items():
            total += times(self.work[now], count)
            total["copied"] += count * (self.copied[now] + size_of(self.left[now] - self.left[last]))
        return total


@torch.no_grad()
def count_pictures(run: trainer.Run, sample: trainer.Sample, count: int, decodes: bool = True) -> Counter[str]:
    """The denoiser runs once for a batch, and counts as often as the pipeline calls it."""
    calls: list[Any] = []

    def counting_calls(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def counted(*args: Any, **kwargs: Any) -> Any:
            before = counts()
            output = forward(*args, **kwargs)
            calls.append(counts() - before)
            return output

        return counted

    with counting() as counts, ExitStack() as stack:
        for denoiser in run.family.denoisers:
            stack.enter_context(patches.repeating_first_output(denoiser))
            stack.enter_context(mock.patch.object(denoiser, "forward", counting_calls(denoiser.forward)))
        pictures = run.sampler.draw_batch(sample, range(count), 0) if decodes else run.sampler.draw_latents(sample, 0)
    repeats = sum(not call["operations"] for call in calls)
    return times(counts() + times(calls[0], repeats), math.ceil(count / len(pictures)))


@torch.no_grad()
def count_plain_step(run: trainer.Run, side: int) -> float:
    """A checkpointed step without any saving: each product thrice, and attention twice forward and once backward."""
    example = run.cache.largest_examples[-1]
    batch = trainer.collate_fn([example], {}, run.cache, run.objective)
    rows = batch.latents.shape[2] * side // example.view.size[0]
    noisy = batch.latents.new_zeros(1, batch.latents.shape[1], rows, rows)
    with Arithmetic() as work, patches.under_autocast(run.model, run.accelerator), trainer.lora_strength(run.model, 0):
        run.model(noisy, batch.time, batch.text, batch.examples)
    return 3 * work.products + 4.5 * work.attention


def count_peer(run: trainer.Run, sample: trainer.Sample, job: dict[str, Any]) -> float:
    own_text = run.cache.text

    def text_of_the_peer(prompt: str) -> dict[str, torch.Tensor]:
        text = own_text(prompt)
        if "text_tokens" in job:
            embeds = text["prompt_embeds"]
            text["prompt_embeds"] = embeds.new_zeros(1, job["text_tokens"], embeds.shape[2])
        return text

    with mock.patch.object(run.cache, "text", text_of_the_peer):
        total = job["examples"] * fmean(count_plain_step(run, side) for side in job["sides"])
        if job["pictures"]:
            side = max(job["sides"])
            steps = min(job["sampling_steps"], run.args.validation_inference_steps)  # a distilled base has fewer
            sample = replace(sample, height=side, width=side, steps=steps)
            total += job["pictures"] * count_pictures(run, sample, 1)["operations"]
    return total


def follow_real_curve(run: trainer.Run, validation: trainer.Validation) -> None:
    """Give the run the scores of a real plain LoRA, until its own rule stops it."""
    if not (run.plan.may_end_early and validation.scorer):
        return
    validation.scorer.yardsticks = dict.fromkeys(validation.scorer.photo_vectors, YARDSTICK)
    for examples, score in read_curves()["lora"].items():
        step = run.progress.step = examples // run.plan.photos_per_step
        run.progress.validations.append({"step": step, "scores": {"subject_score": score}, "learnt": bool(step)})
        if trainer.training.shorten_if_learnt(run, validation, trainer.has_levelled_off):
            return


def count_job(run: trainer.Run, validation: trainer.Validation, signals: SaveOnSignal, peers: Any) -> dict[str, Any]:
    steps = StepCounts(run, signals)
    run.model.eval()
    sample = validation.samples[0]
    one_validation = times(count_pictures(run, sample, run.args.num_validation_images), len(validation.samples))

    frames = run.sampling.frames
    clip = count_pictures(run, as_short_clip(sample, frames, run.family), 1) if frames > 1 else Counter()
    base_clips = trainer.training.plan_clips(run.dataset.photos, run.family)
    for_motion = count_pictures(run, base_clips[0], len(base_clips), decodes=False) if base_clips else Counter()

    def whole_job() -> dict[str, int]:
        samples = times(one_validation, sum(validation.is_due(step) for step in range(run.plan.steps + 1))) + clip
        return steps.of_all_steps(run) + for_motion + samples + Counter(operations_of_samples=samples["operations"])

    figures: dict[str, Any] = {"in full": whole_job()}
    follow_real_curve(run, validation)
    figures["levelled"] = whole_job()
    figures["peers"] = {name: count_peer(run, sample, job) for name, job in peers.items()}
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
