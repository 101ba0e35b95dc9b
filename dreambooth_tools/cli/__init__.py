"""From a command line to a checked job, and from that to a run."""

from dreambooth_tools.cli.job import Job, check_job, check_machine_for, check_unseen_photos
