"""How long a run is."""

import math
from dataclasses import dataclass
from typing import Self

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.options.rules import generates_class_images

DEFAULT_STEPS = 500


@dataclass(frozen=True)
class Plan:
    """A run's length, in optimizer steps."""

    steps: int
    steps_per_epoch: int
    photos_per_step: int

    @classmethod
    def of(cls, args: Args, photos: int, processes: int) -> Self:
        """An epoch is a count of steps: enough to see the photos, or a class's images if those are more, once."""
        photos_per_step = args.train_batch_size * args.gradient_accumulation_steps * processes
        images = photos * args.repeats
        if generates_class_images(args):
            images = max(images, args.num_class_images)
        if args.alternate_class_images:
            images *= 2
        steps_per_epoch = math.ceil(images / photos_per_step)
        if args.max_train_steps:
            steps = args.max_train_steps
        elif args.num_train_epochs:
            steps = args.num_train_epochs * steps_per_epoch
        else:
            steps = DEFAULT_STEPS
        return cls(steps, steps_per_epoch, photos_per_step)
