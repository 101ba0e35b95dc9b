"""Messages, errors, files, flags, devices and patches: what every other package uses."""

from dreambooth_tools.utils.basics import DTYPES, MIB, Size, Tensors, hash_of, shuffled, split_commas, uniform
from dreambooth_tools.utils.console import bars_on_stdout, progress_bar, say, say_notes
from dreambooth_tools.utils.devices import release_memory, shares_main_memory, to_device
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import Args, Parser
from dreambooth_tools.utils.process import errors_in_one_line, repeatable
