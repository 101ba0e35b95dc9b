"""Other trainers' jobs, translated into our options."""

from dreambooth_tools.convert.detect import parse_options
