"""--mask_missing: DINO finds what a subject's photos have in common, and SAM 2 draws the outline of that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from dreambooth_tools.data.images import Photo, load_image, subjects_of
from dreambooth_tools.data.masks import save_made_mask, where_masks_belong
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, ScoreOptions
from dreambooth_tools.utils.basics import pick_evenly
from dreambooth_tools.utils.console import progress_bar
from dreambooth_tools.utils.devices import check_kernels, release_memory, usual_device
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.flags import path_text, section, without

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
PATCHES = 28  # along each side of a photo, for DINO
MASK_SIDE = 1024
MOST_TEACHERS = 32  # the photos from which the look of a subject is learnt
IMAGENET_MEAN = (0.485, 0.456, 0.406)  # both models were trained under these
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class MaskerOptions(ScoreOptions):
    mask_model: str = section("Photos and captions", resume="accept")(
        path_text, DEFAULT_MODEL, "The SAM 2 model that outlines the subject.", idle=without("mask_missing")
    )


def normalised(image: Image.Image, side: int) -> Tensor:
    pixels = torch.from_numpy(np.array(image.resize((side, side), Image.Resampling.BICUBIC))) / 255
    return ((pixels - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)).permute(2, 0, 1)[None]


def blurred(grid: Tensor) -> Tensor:
    return F.avg_pool2d(grid[None], 3, stride=1, padding=1, count_include_pad=False)[0]


def fit_probe(looks: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """A linear test of a patch: 1 for those that DINO attends to, and -1 for those that it passes over.

    Attention is spotty, and falls on other things too. One test for all the photos keeps what they agree on.
    """
    rows = []
    targets = []
    for features, attention in looks:
        is_subject = attention >= attention.quantile(0.9)
        is_background = attention <= attention.quantile(0.3)
        for chosen, target in ((is_subject, 1.0), (is_background, -1.0)):
            weight = chosen.sum().rsqrt()  # so that the two kinds weigh alike
            rows.append(weight * features[chosen])
            targets.append(weight * torch.full([len(rows[-1])], target))
    inputs = torch.cat(rows)
    ridge = 0.02 * len(looks) * torch.eye(inputs.shape[1])
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ torch.cat(targets))


def main_region(evidence: Tensor) -> Tensor:
    """The patches of the subject that are joined to the surest one."""
    smooth = blurred(evidence)
    region = smooth == smooth.max()
    for _ in range(2 * len(evidence)):
        region = region | (F.max_pool2d(region[None].float(), 3, stride=1, padding=1)[0].bool() & (evidence > 0))
    return region


def spread_points(evidence: Tensor, region: Tensor, count: int) -> Tensor:
    """Sure patches of a region that lie far apart, as (x, y) from 0 to 1."""
    smooth = blurred(evidence)
    sure = region & (smooth >= smooth[region].median())
    places = (sure.nonzero().flip(1) + 0.5) / len(evidence)
    points = places[smooth[sure].argmax()][None]
    for _ in range(count - 1):
        points = torch.cat([points, places[torch.cdist(places, points).amin(dim=1).argmax()][None]])
    return points


class Masker:
    def __init__(self, options: MaskerOptions) -> None:
        import transformers

        self.device = usual_device()
        check_kernels(self.device)
        hub = options.hub_keywords
        name = options.subject_model or DEFAULT_SUBJECT_MODEL
        remedy = "Give --subject_score_model the Hub id or folder of a DINOv2."
        with as_user_error(f"Cannot load {name}, which finds the subject for --mask_missing", remedy):
            dino = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", **hub)
            self.dino_side = PATCHES * dino.config.patch_size
        with as_user_error(f"Cannot load --mask_model {options.mask_model}", "Give a SAM 2's Hub id or folder."):
            sam = transformers.Sam2Model.from_pretrained(options.mask_model, **hub)
        self.dino = dino.to(self.device, torch.float32)
        self.sam = sam.to(self.device, torch.float32)

    def look(self, photo: Photo) -> tuple[Tensor, Tensor]:
        """Each patch's features, and how much the class token attends to it."""
        pixels = normalised(load_image(photo, 256), self.dino_side).to(self.device)
        output = self.dino(pixels, output_attentions=True)
        features = F.normalize(output.last_hidden_state[0, -(PATCHES**2) :], dim=1).cpu()
        attention = output.attentions[-1][0, :, 0, -(PATCHES**2) :].mean(dim=0).cpu()
        return F.pad(features, (0, 1), value=1.0), blurred(attention.log().view(PATCHES, PATCHES)).flatten()

    def embed(self, photo: Photo) -> list[Tensor]:
        side = self.sam.config.prompt_encoder_config.image_size
        return self.sam.get_image_embeddings(normalised(load_image(photo, side // 2), side).to(self.device))

    def outline(self, photo: Photo, evidence: Tensor) -> Tensor:
        """SAM's logits for the one of its outlines that takes in the most evidence for the subject."""
        side = self.sam.config.prompt_encoder_config.image_size
        region = main_region(evidence)
        places = region.nonzero().flip(1)
        box = torch.cat([places.amin(dim=0), places.amax(dim=0) + 1]) * side / PATCHES
        points = spread_points(evidence, region, count=4) * side
        with_box = {"input_boxes": box.view(1, 1, 4)}
        with_points = {"input_points": points.view(1, 1, -1, 2), "input_labels": torch.ones(1, 1, len(points)).int()}
        embeddings = self.embed(photo)
        candidates = []
        for prompt in (with_box, with_points, with_box | with_points):
            inputs = {name: value.to(self.device) for name, value in prompt.items()}
            candidates.append(self.sam(image_embeddings=embeddings, **inputs).pred_masks[0, 0].cpu())
        logits = torch.cat(candidates)
        covered = F.adaptive_avg_pool2d(logits.sigmoid(), PATCHES)
        return logits[(covered * evidence).sum(dim=(1, 2)).argmax()]

    def mask(self, photo: Photo, probe: Tensor) -> Image.Image:
        features, _ = self.look(photo)
        logits = self.outline(photo, (features @ probe).view(PATCHES, PATCHES))
        width, height = ImageOps.contain(load_image(photo, 256), (MASK_SIDE, MASK_SIDE)).size
        is_subject = F.interpolate(logits[None, None], (height, width), mode="bilinear")[0, 0] > 0
        if not is_subject.any():  # then nothing is known, and all of the photo is learnt
            is_subject = ~is_subject
        return Image.fromarray(255 * is_subject.to(torch.uint8).numpy())

    def forget_positions(self) -> None:
        """transformers would keep SAM's latest table of positions, of 64 MiB, on the GPU. A tiny one replaces it."""
        self.sam.vision_encoder.neck.position_encoding(torch.Size([1, 1, 1, 1]), "cpu", torch.float32)


@torch.no_grad()
def make_missing_masks(photos: Sequence[Photo], options: DataOptions, masking: MaskerOptions) -> int:
    """Write a mask for each photo that has none. Returns how many."""
    paths = where_masks_belong(photos, options)
    if not paths:
        return 0
    masker = Masker(masking)
    with progress_bar("Masks", total=len(paths)) as bar:
        for subject in subjects_of(paths):
            teachers = pick_evenly([photo for photo in photos if photo.subject == subject], MOST_TEACHERS)
            probe = fit_probe([masker.look(photo) for photo in teachers])
            for photo in [photo for photo in paths if photo.subject == subject]:
                save_made_mask(masker.mask(photo, probe), photo, paths[photo])
                bar.update()
    masker.forget_positions()
    del masker
    release_memory()
    return len(paths)
