"""The training set: subjects, each file's role, captions and crops."""

from dreambooth_tools.data.images import Photo, subjects_of
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject, without_subjects
from dreambooth_tools.data.tags import arrange_tags, count_variants, variant_for
from dreambooth_tools.data.training_set import trigger_prompts
from dreambooth_tools.data.views import Example, PromptKey, View, buckets_for
