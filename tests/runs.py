"""Ways to run the trainer, in this process or in its own, and to read what it wrote."""

import json
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import train_dreambooth_lora as trainer
from dreambooth_tools import evaluate
from dreambooth_tools.cli.defaults import with_family_defaults
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.memory.plan import MemoryLog
from dreambooth_tools.models.loading import load_family
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.status import STATUS_FILE
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Progress
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.console import notes
from dreambooth_tools.utils.parser import ONE_FOLDER, name_of, split_flags

ROOT = Path(__file__).parent.parent
DATA = ROOT / "data"
SCRIPT = ROOT / "train_dreambooth_lora.py"
LORA = "pytorch_lora_weights.safetensors"
KOHYA = "pytorch_lora_weights_kohya.safetensors"
PYTHON = [sys.executable]
LAUNCHER = [sys.executable, "-m", "accelerate.commands.launch", "--quiet", "--num_processes", "1"]
PROMPT = "a photo of sks ball"
FULL_GPU = [  # what a RuntimeError says, when it is not torch's own allocator that finds no room
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
]


def each(names, quick):
    """Repeat a test for each `name`. `make test` runs the quick ones, and `make test-slow` the others."""
    assert set(quick) <= set(names)
    cases = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", cases)


def words(output, flags="", *more):
    """The command line of a short run on the demo's base. Later flags override earlier ones."""
    is_listed = "--concepts_list" in flags or "--train_data_dir" in flags
    photos = [] if is_listed or "--dataset_name" in flags else ["--instance_data_dir", DATA / "subject"]
    prompt = [] if is_listed else ["--instance_prompt", PROMPT]
    steps = [] if "--num_train_epochs" in flags else ["--max_train_steps", 2]
    base = ["--pretrained_model_name_or_path", DATA / "base", *prompt, "--output_dir", output]
    usual = shlex.split("--resolution 32 --train_batch_size 2 --seed 0 --report_to none")
    if re.search(r"models\d*/qwen21", flags):  # it takes nothing smaller, and its own adapter is on the Hub
        flags = flags.replace("--resolution 16", "--resolution 32").replace("buckets 16,32", "buckets 32,64")
        usual += [] if "--training_adapter" in flags else ["--training_adapter", "none"]
    if re.search(r"models\d*/wan", flags) and "--validation_prompt" in flags:  # a clip is for the tests that ask
        usual += ["--validation_frames", "1"]
    return with_last_folders([*base, *photos, *steps, *usual, *shlex.split(flags), *more])


def with_last_folders(line):
    """A command line with only the last of each flag that names photos, since a second is refused."""
    groups = split_flags([str(word) for word in line])
    last = {name_of(group): group for group in groups if name_of(group) in ONE_FOLDER}
    return [word for group in groups if last.get(name_of(group), group) is group for word in group]


def options(flags="", family=trainer.StableDiffusion):
    """Parsed options, with the family's defaults."""
    args = trainer.parse_args(words("unused", flags))
    source = source_of(args, family)
    source.distillation = None  # it would read a base of that family
    return with_family_defaults(args, source)


def source_of(args, family=None):
    """The base that some options name, taken for one of a family if that is given."""
    source = ModelSource(ModelOptions.of(args), trainer.FAMILIES)
    if family:
        source.family = family
    return source


def data_options(flags=""):
    return DataOptions.of(options(flags))


def noted():
    """What has been noted as left out or assumed, since this was last asked."""
    text = "\n".join(map(str, notes))
    notes.clear()
    return text + "\n" if text else ""


def checked_job(argv):
    """What the script has made of a command line by the time that it would load the base."""
    with mock.patch.object(trainer, "run_job", lambda job, _: job):
        return run_words(argv)


def loaded_family(args, kind):
    """A base, loaded on the CPU in fp32."""
    return load_family(source_of(args, kind), args, torch.float32, MemoryLog(None, torch.device("cpu")))


def stock(folder, **options):
    """diffusers' own pipeline, of either kind."""
    if Path(folder, "modular_model_index.json").exists():
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        if "prompt_upsampler" in pipe.blocks.sub_blocks:
            (blocks := pipe.blocks).sub_blocks.pop("prompt_upsampler")
            pipe = blocks.init_pipeline(str(folder))
        pipe.load_components(**options)
    else:
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def drawn_by(pipe, **settings):
    """A stock pipeline's first picture, as numbers. A transparent one is laid over white."""
    if isinstance(pipe, diffusers.ModularPipeline) and "guidance_scale" in settings:
        pipe.update_components(guider=pipe.guider.new(guidance_scale=settings.pop("guidance_scale")))
    if isinstance(pipe, diffusers.WanPipeline):
        return as_opaque(pipe(**settings, num_frames=1, output_type="pil").frames[0][0])
    return as_opaque(pipe(**settings).images[0])


def as_opaque(image):
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")), float)[
        ..., :3
    ]


def batches_of(dataset, steps, position=0, process=0, processes=1):
    """One process's batches of the next steps."""
    args = dataset.args
    photos_per_step = args.train_batch_size * args.gradient_accumulation_steps * processes
    plan = Plan(steps, 1, photos_per_step, args.final_resolution_steps)
    return dataset.remaining_batches(Progress(position=position), plan, process, processes)


def replace_everywhere(monkeypatch, name, replacement):
    """Replace a function of the library in its own module, and in each that has imported it."""
    modules = [module for key, module in sys.modules.items() if key.startswith("dreambooth_tools.")]
    holders = [module for module in (trainer, *modules) if name in vars(module)]
    assert holders, name
    for module in holders:
        monkeypatch.setattr(module, name, replacement)


def watch_gradients(monkeypatch):
    """A list that gets all the gradients of each step, unscaled and not yet clipped, as one vector."""
    gradients, clip = [], torch.nn.utils.clip_grad_norm_

    def watched(parameters, limit):
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in parameters]))
        return clip(parameters, limit)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", watched)
    return gradients


def run_words(argv):
    return trainer.main(trainer.parse_args([str(word) for word in argv]))


def train(output, flags="", *more):
    return run_words(words(output, flags, *more))


def launch(output, flags="", start=PYTHON, script=SCRIPT, **popen):
    """Run in a process of its own, to the end."""
    command = [*start, str(script), *words(output, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **popen)


def torchrun(*layout):
    return [sys.executable, "-m", "torch.distributed.run", "--master_addr", "127.0.0.1", *map(str, layout)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, process):
    """Wait until something holds, while the process lives."""
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, "the process ended early"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lora(output):
    """Of Wan 2.2's two files, the keys begin with their names."""
    experts = sorted(Path(output).glob("*_noise.safetensors"))
    if experts:
        return {f"{path.stem}.{key}": value for path in experts for key, value in load_file(path).items()}
    return load_file(Path(output) / LORA)


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def step_of(output):
    return json.loads(header(Path(output) / LORA)["training_info"])["step"]


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def checkpoints(output):
    return sorted(path.name for path in Path(output).iterdir() if "checkpoint" in path.name)


def assert_same(first, second, tolerance=0.0):
    """Two LoRAs are equal, and did train."""
    first, second = lora(first), lora(second)
    assert any(value.any() for key, value in first.items() if "lora_B" in key)
    if not torch.cuda.is_available():
        torch.testing.assert_close(first, second, rtol=0, atol=tolerance)
        return
    # A GPU rounds differently from run to run, and Adam makes a whole step of that in a few weights.
    assert first.keys() == second.keys()
    ours, theirs = (torch.cat([file[key].flatten() for key in first if "lora_B" in key]) for file in (first, second))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def differ(first, second):
    first, second = lora(first), lora(second)
    return any(not torch.equal(value, second[key]) for key, value in first.items())


def prior(folder, count=3):
    """The flags of a quick prior preservation."""
    return (
        f" --with_prior_preservation --class_prompt 'a photo of ball' --class_data_dir {folder}"
        f" --num_class_images {count} --class_inference_steps 2 "
    )


def pairs(to_edit=None):
    """The flags that make the second subject's pictures the references of the first's."""
    return f" --reference_dir {DATA / 'second_subject'} " + (f"--validation_image {to_edit} " if to_edit else "")


SAMPLES = f" --validation_prompt '{PROMPT}' --num_validation_images 2 --validation_inference_steps 2 "
# Adam would turn rounding noise in a gradient near zero into a whole step; a large epsilon keeps it linear.
LINEAR = " --adam_epsilon 1e-2 --learning_rate 1e-2 "


def snapshot(folder):
    """Each file below a folder, with what would show that it was moved, replaced or changed."""
    own = (manifest.NAME, STATUS_FILE)
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in own)
    return {path.relative_to(folder).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def program_of_the_card(run):
    return (run / "README.md").read_text().split("```python\n")[1].split("\n```")[0]


def names_of_the_card(run, monkeypatch):
    """Run the program in a model card, seeded and shortened."""
    program = program_of_the_card(run)
    program = re.sub(r"num_inference_steps=\d+", "num_inference_steps=2, generator=torch.manual_seed(0)", program)
    monkeypatch.chdir(run)
    exec(program, names := {})
    assert [*run.glob("subject.png"), *run.glob("subject.webp")]
    return names


def evaluation(base, lora, flags=""):
    """dreambooth-evaluate's options and its job, for one picture of each prompt."""
    unread = "--photos . --prompts . --identifier sks --images_per_prompt 1 "
    given = evaluate.parse_args(["--model", str(base), "--lora", str(lora), *shlex.split(unread + flags)])
    return given, evaluate.choose_job(given)


def evaluated_pictures(base, lora, prompt, flags=""):
    return evaluate.generate_pictures([prompt], *evaluation(base, lora, "--steps 2 " + flags))


def evaluated_pipeline(base, lora):
    """The pipeline that dreambooth-evaluate draws with."""
    _, job = evaluation(base, lora)
    _, sampler = job.load(job.read_lora(lora, "--lora"), evaluate.choose_samples(["a"], 2, job))
    return sampler.family.pipe
