"""A run: its optimizers, its steps, its validation, its checkpoints and its folder."""

from dreambooth_tools.training.checkpoints import CHECKPOINT_FORMAT, load_checkpoint, read_checkpoint, write_state
from dreambooth_tools.training.exports import export_result, export_step, take_over_folder
from dreambooth_tools.training.losses import LossOptions, mean_of_each, per_example
from dreambooth_tools.training.motion import generate_clips, plan_clips
from dreambooth_tools.training.passes import Pass, Passes, in_one_forward_pass, next_step
from dreambooth_tools.training.run import Hooks, Run
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.steps import (
    SaveOnSignal,
    StepLog,
    check_nothing_was_unfrozen,
    prepare_model,
    save_on_main_process,
    share_other_gradients,
)
from dreambooth_tools.training.stopping import shorten_if_learnt
from dreambooth_tools.training.trials import dry_run, fit_run, step_that_fits, try_sampling
from dreambooth_tools.training.validation import Validation, rank
