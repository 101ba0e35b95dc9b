"""--early_stopping: the rule on real curves, and all that depends on a length which is found on the way."""

import re
import shutil
from pathlib import Path
from unittest import mock

import likeness_curves
import pytest
import yaml
from forked import finish, two_processes
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import DATA, LINEAR, PROMPT, ROOT, assert_same, checked_job, metrics, run_words, step_of, trainer

from dreambooth_tools.sampling.scores import Scorer
from dreambooth_tools.training.validation import Validation

pytestmark = pytest.mark.usefixtures("no_plot")
LATEST = " --resume_from_checkpoint latest "
BASE = 0.2
YARDSTICK = 0.8


def stop_of(*scores):
    return likeness_curves.stop_of({200 * count: score for count, score in enumerate([BASE, *scores])}, YARDSTICK)


@pytest.mark.parametrize("yardstick", likeness_curves.YARDSTICKS)
def test_on_real_curves_it_stops_the_plain_runs_and_cuts_at_most_two_short(yardstick):
    curves = likeness_curves.read_curves()
    stops = {name: likeness_curves.stop_of(curve, yardstick) for name, curve in curves.items()}
    assert len(stops) == 30 and all(stops[name] <= 800 for name in ("lora", "lora-rank64", "dora-rank64"))
    best = {
        name: max(score for seen, score in curves[name].items() if seen <= (stops[name] or 1400)) for name in stops
    }
    assert sum(best[name] < curves[name][1400] - 0.05 for name in curves) <= 2
    assert stops["fourierft"] is stops["ln_tuning"] is stops["loha"] is None  # two never learn, and one still rises


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.7] * 9, 600),
        ([0.52] * 9, 800),  # 53% of the way
        ([0.45] * 9, 1000),  # 42%
        ([0.4] * 9, None),
        ([0.62, 0.66, 0.7, 0.74, 0.78], None),
        ([0.4, 0.35, 0.3, 0.5, 0.7, 0.7, 0.7], 1400),  # it falls, and rises again
    ],
)
def test_the_lower_the_likeness_the_longer_it_waits(scores, expected):
    assert stop_of(*scores) == expected


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 0.43), max_size=10))
def test_a_likeness_that_has_not_risen_never_stops_a_run(scores):
    assert stop_of(*scores) is None


def is_finished(words):
    with mock.patch.object(trainer, "run_job") as run_job:
        run_words(words)
    return not run_job.called


def follow(set_attribute, score_at):
    """Have the subject's samples score as a function of the step and the prompt says, under a yardstick of 0.8."""
    score, compare = Validation.score, Scorer.compare_photos

    def scored(validation, pictures, progress):
        score(validation, pictures, progress)
        for picture in pictures:
            value = score_at(progress.step, picture.sample.prompt) if progress.step else BASE
            picture.scores = {name: value for name in picture.scores if name.startswith("subject_score")}
        return True

    def compared(scorer, *given):
        compare(scorer, *given)
        scorer.yardsticks = dict.fromkeys(scorer.yardsticks, YARDSTICK)

    set_attribute(Validation, "score", scored)
    set_attribute(Scorer, "compare_photos", compared)


@pytest.fixture
def level(monkeypatch):
    follow(monkeypatch.setattr, lambda *_: 0.7)


@pytest.fixture
def line(tiny_model, monkeypatch):
    """The README's command on the second miniature, for 20 steps at most and with a validation every 4."""
    monkeypatch.setattr("dreambooth_tools.cli.preset.PRESET_EXAMPLES", 20)

    def words(output, flags="", photos=DATA / "large" / "subject"):
        given = ["--pretrained_model_name_or_path", DATA / "flow_base", "--output_dir", output, "--preset", "subject"]
        given += ["--instance_data_dir", photos, "--instance_prompt", PROMPT] if photos else []
        given += ["--subject_score_model", tiny_model("dino"), "--validation_prompt", "[trigger] at night"]
        flags = f"--validation_steps 4 --early_stopping_patience 8 --validation_inference_steps 1 {flags}"
        return [*map(str, given), *f"--resolutions 16,32 --lora_layers to_q --seed 0 --report_to none {flags}".split()]

    return words


def test_it_ends_a_tenth_later_at_the_largest_size_and_says_how_to_go_on(line, level, tmp_path, monkeypatch, capsys):
    sizes, collate = [], trainer.collate_fn

    def watched(examples, *more):
        sizes.append(examples[0].view.size[0])
        return collate(examples, *more)

    monkeypatch.setattr(trainer, "collate_fn", watched)
    run = run_words(line(tmp_path, "--dataloader_num_workers 2"))
    printed = capsys.readouterr().out
    assert [record["step"] for record in run.progress.validations] == [0, 4, 8, 12, 14]
    assert step_of(tmp_path) == metrics(tmp_path)[-1]["step"] == len(sizes) == 14
    assert sizes[12:] == [32, 32] and sizes[:12].count(16) >= 6
    kept = sorted(path.stem for path in tmp_path.glob("steps/*.safetensors"))
    assert kept == [f"{tmp_path.name}-{step:06d}" for step in (4, 8, 12, 14)]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["early_stopping"] is True
    assert "from 14 to 20" in printed and "Steps (at most)" in printed and "14/14" in printed
    assert "It stopped at step 14 of at most 20, since the likeness had risen" in printed

    run_words(line(tmp_path, LATEST))
    assert re.search("Nothing to do: .* step 14. To go on, add --no_early_stopping", capsys.readouterr().out)
    assert run_words(line(tmp_path, re.search("To go on, add (.*) to the command", printed)[1])).progress.step == 20
    assert sizes[14:].count(16) and sizes[18:] == [32, 32]
    assert is_finished(line(tmp_path, LATEST))


@pytest.mark.slow
def test_a_resume_from_any_step_ends_there_too_with_the_same_bits(line, level, tmp_path):
    flags = "--checkpointing_steps 1 --early_stopping --lr_scheduler linear "  # which falls as over the full length
    run_words(line(tmp_path / "whole", flags))
    for step in (11, 12, 13):
        resume = f"--resume_from_checkpoint {tmp_path / 'whole' / f'checkpoint-{step}'}"
        assert run_words(line(tmp_path / str(step), flags + resume)).progress.step == 14
        assert_same(tmp_path / "whole", tmp_path / str(step))


@pytest.mark.slow
def test_a_length_that_is_given_later_holds(line, level, tmp_path, capsys):
    run_words(line(tmp_path))
    for length in (20, 30):
        assert checked_job(line(tmp_path, LATEST + f"--max_train_steps {length}")).plan.steps == length
    own = ["--config", tmp_path / "config.yaml", *LATEST.split()]
    assert is_finished(own)
    run = run_words([*own, "--max_train_steps", 17])
    assert run.progress.step == 17 and "to --no_early_stopping" in capsys.readouterr().out
    assert is_finished(["--config", tmp_path / "last-step-17" / "config.yaml", *LATEST.split()])


@pytest.mark.slow
def test_a_stopped_run_stays_so_when_its_scorer_cannot_be_fetched(line, level, hub, tmp_path, monkeypatch):
    words = line(tmp_path)
    del words[words.index("--subject_score_model") : words.index("--subject_score_model") + 2]
    run_words(words)
    monkeypatch.setattr("dreambooth_tools.cli.preset.can_load_scorer", lambda *_: False)
    assert is_finished([*words, *LATEST.split()])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["no rise", "one photo", "unseen photos", "one subject of two"])
def test_it_runs_in_full_where_it_cannot_know_that_all_is_learnt(case, line, tmp_path, monkeypatch, capsys):
    follow(monkeypatch.setattr, lambda _, prompt: BASE if case == "no rise" or "zwx" in prompt else 0.7)
    photos = tmp_path / "photos"
    photos.mkdir()
    for number in range({"one photo": 1, "unseen photos": 19}.get(case, 2)):
        shutil.copy(DATA / "subject" / f"{number % 5}.png", photos / f"{number}.png")
    words = line(tmp_path / "out", "--resolutions 32", photos)
    words.remove("--resolutions")
    words.remove("16,32")
    if case == "one subject of two":
        monkeypatch.chdir(ROOT)
        words = line(
            tmp_path / "out", "--concepts_list data/two_subjects.yaml --max_train_steps 20 --early_stopping", None
        )
    assert run_words(words).progress.step == 20
    assert "It ran all 20 steps, since the scores" in capsys.readouterr().out


def test_every_prompt_of_a_last_stage_that_comes_early_has_been_encoded(line, photos, tmp_path, monkeypatch):
    for number in range(5):
        (photos / f"{number}.txt").write_text(f"{PROMPT}, {number}, b, c, d")
    monkeypatch.setattr(trainer, "train", lambda *_: None)
    monkeypatch.setattr(trainer.reports, "finish", lambda *_: None)
    monkeypatch.setattr(trainer.reports, "write_reports", lambda *_: None)
    run = run_words(line(tmp_path / "out", "--shuffle_caption --bare_prompt_share 0", photos))
    for run.plan.levelled_at in (4, 8, 12, 16):
        batches = run.dataset.remaining_batches(trainer.Progress(), run.plan)
        assert all(example.prompt in run.cache for batch in batches for example in batch)


@pytest.mark.slow
def test_two_processes_stop_together(line, on_cpu, level, tmp_path):
    flags = LINEAR + "--early_stopping --max_train_steps 20 "
    program = tmp_path / "program.py"
    program.write_text(
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nimport test_stopping as own\n"
        "own.follow(setattr, lambda *_: 0.7)\nown.trainer.cli()\n"
    )
    finish(two_processes([program, *line(tmp_path / "two", flags)], tmp_path / "log"), tmp_path / "log")
    run_words(line(tmp_path / "one", flags + "--gradient_accumulation_steps 2"))
    assert step_of(tmp_path / "two") == 14
    assert_same(tmp_path / "one", tmp_path / "two", 1e-5)
