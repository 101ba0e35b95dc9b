"""No step is lost to a scorer that fails or is absent."""

import pytest
import torch
from runs import DATA, LORA, SAMPLES, assert_same, metrics, replace_everywhere, step_of, train, trainer
from safetensors.torch import load_file

from dreambooth_tools.sampling.scores import Scorer
from dreambooth_tools.training.exports import export_lora

pytestmark = pytest.mark.usefixtures("no_plot")
EACH_STEP = SAMPLES + "--max_train_steps 3 --validation_steps 1 --resume_from_checkpoint latest "


@pytest.fixture
def scored(tiny_model):
    return EACH_STEP + f"--subject_score_model {tiny_model('dino')} "


def script_scores(monkeypatch, scores):
    """Have the scorer give these subject scores, call by call, and fail at each None."""
    scores = iter(scores)

    def score(scorer, prompts, *_, **__):
        if not scorer.dino:
            return [{}] * len(prompts)
        value = next(scores)
        if value is None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [{"subject_score": value}] * len(prompts)

    monkeypatch.setattr(Scorer, "__call__", score)


def test_a_step_whose_scoring_fails_once_is_scored_and_can_be_the_best(scored, tmp_path, monkeypatch):
    script_scores(monkeypatch, [0.1, 0.2, None, 0.9, 0.3])
    train(tmp_path, scored)
    assert [line["subject_score"] for line in metrics(tmp_path)] == [0.1, 0.2, 0.9, 0.3]
    assert step_of(tmp_path / "best") == 2


def test_a_step_that_cannot_be_scored_is_kept_and_named(scored, baseline, tmp_path, monkeypatch):
    script_scores(monkeypatch, [-9, -8, None, None, -9])
    train(tmp_path, scored + f"--validation_data_dir {DATA / 'held_out'}")
    assert step_of(tmp_path / "best") == 1  # a held-out loss is no match for a score, however low that is
    kept = load_file(tmp_path / "steps" / "pytorch_lora_weights-000002.safetensors")
    torch.testing.assert_close(kept, load_file(baseline("") / LORA))
    assert "step 2, from the choice of the best" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_a_resume_without_the_scorer_keeps_the_best_step(scored, tmp_path, monkeypatch):
    script_scores(monkeypatch, [0.1, 0.9, 0.2, 0.3, 0.4])
    train(tmp_path, scored)
    run = train(tmp_path, EACH_STEP + "--max_train_steps 4")
    assert run.args.subject_score_model is None
    assert_same(tmp_path / "earlier-run-1" / "best", tmp_path / "best")
    assert "The latest step was not scored" in (tmp_path / "README.md").read_text()
    train(tmp_path, scored + "--max_train_steps 5")
    assert step_of(tmp_path / "best") == 1
    train(tmp_path, scored + "--max_train_steps 5 --validation_prompt other --save_dtype fp16")  # it only exports
    assert step_of(tmp_path / "best") == 1


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("failures", [1, 9])
def test_a_run_does_not_end_well_with_a_stale_best_step(failures, scored, tmp_path, monkeypatch):
    def export(run, prefix=""):
        nonlocal failures
        if prefix and run.best_step == 2 and failures:
            failures -= 1
            raise trainer.UserError("Cannot write best")
        export_lora(run, prefix)

    replace_everywhere(monkeypatch, "export_lora", export)
    script_scores(monkeypatch, [0.1, 0.2, 0.9, 0.3])
    if failures > 1:
        with pytest.raises(trainer.UserError, match="Cannot write best"):
            train(tmp_path, scored)
        failures = 0
    train(tmp_path, scored)
    assert (step_of(tmp_path / "best"), step_of(tmp_path), step_of(tmp_path / "last-step-3")) == (2, 2, 3)
