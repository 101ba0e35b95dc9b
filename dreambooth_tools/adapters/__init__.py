"""The adapter, the model that holds it, and the files that it is exported to and read from."""

from dreambooth_tools.adapters.adapter import (
    CLIP_TARGETS,
    adaptable_layers,
    check_blocks,
    check_layer_endings,
    layers_ending_in,
    lora_strength,
)
from dreambooth_tools.adapters.export import (
    ExportOptions,
    common_header,
    diffusers_header,
    has_kohya_file,
    kohya_header,
    kohya_tensors,
    loading_a_lokr,
    loading_a_lora,
    main_files,
    serialize,
)
from dreambooth_tools.adapters.lokr import add_lokr
from dreambooth_tools.adapters.model import TrainedModel
