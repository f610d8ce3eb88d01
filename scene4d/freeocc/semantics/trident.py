"""Trident (Shi et al., 2024): CLIP or SigLIP values, aggregated by DINO within windows and by SAM across the image."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor

from scene4d.freeocc.semantics.encoders import DinoEncoder
from scene4d.freeocc.semantics.interface import ImageSemantics, Segments, validate_segmentation_settings
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.semantics.patch_grids import (
    FeatureGrid,
    GridShape,
    compute_grid_shape,
    compute_region_means,
    make_sliding_windows,
    merge_windows,
    resample_grid,
)
from scene4d.freeocc.semantics.pretrained import Image, ImagePreprocessor, load_pretrained
from scene4d.freeocc.semantics.superpixels import compute_superpixels
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError

_SIMILARITY_THRESHOLD = 1.2  # patches attend to each other above this multiple of the mean cosine similarity
_DINO_LOGIT_SCALE = 3
_MIN_REGION_AREA = 0.002  # fraction of the image; smaller regions do not prompt SAM
_MIN_MASK_IOU = 0.5  # between SAM's mask and the region that prompted it
_PROMPT_BATCH_SIZE = 16


class Trident(ImageSemantics):
    """Trident, averaged over superpixels.

    Args:
        model: A CLIP or fixed-resolution SigLIP model: its Hugging Face id, or a directory.
        dino: A timm ViT, likewise.
        sam: A SAM model, likewise.
        templates: Prompt templates, in which `{}` stands for a class name.
        patches: Patches per image.
        window: Patches a side of each sliding window.
        stride: Patches between windows.
        segments: Superpixels per image.
        refine: Prompt SAM with the box, innermost point and mask of each connected region of one vocabulary word.
            SAM's mask then becomes a segment with that region's mean embedding.
        novelty: See `Semantics`.
        device: Where the networks run.
    """

    protocol_name = "Trident"

    def __init__(
        self,
        model: str,
        dino: str,
        sam: str,
        templates: Sequence[str],
        patches: int = 588,
        window: int = 14,
        stride: int = 7,
        segments: int = 400,
        refine: bool = True,
        novelty: float = 0.35,
        device: Device = "auto",
    ) -> None:
        validate_segmentation_settings(segments, novelty)
        if patches < 1:
            raise UserError(f"semantics.patches must be >= 1, got {patches!r}.")
        if not 1 <= stride <= window:  # a larger stride would leave patches outside every window
            raise UserError(f"semantics.stride must be from 1 to semantics.window={window}, got {stride!r}.")
        self.patches = patches
        self.window = window
        self.stride = stride
        self.segments = segments
        self.refine = refine
        self.novelty = novelty
        self.device = resolve_device(device)
        self.language = Language.open(model, templates, device)
        self.encoder = self.language.image_encoder
        self.dino = DinoEncoder(dino, self.device)
        self.sam = load_pretrained(sam, {"sam": "SamModel"}, self.device)
        self.sam_preprocessor = ImagePreprocessor.from_pretrained(sam, "sam", self.device)

    @torch.no_grad()
    def segment_image(self, image: Image) -> Segments:
        sam_features, affinity, grid_shape = self._encode_with_sam(image)
        values = resample_grid(self._compute_window_values(image), grid_shape).flatten(0, 1)
        values = (affinity @ values).unflatten(0, grid_shape)
        superpixel_ids = compute_superpixels(image, self.segments)
        embeddings = self.encoder.project_values(compute_region_means(values, superpixel_ids))
        segments = Segments(superpixel_ids, embeddings.cpu())
        return self._refine_segments(segments, sam_features) if self.refine else segments

    def _compute_window_values(self, image: Image) -> FeatureGrid:
        """Aggregate the values within each window by DINO's similarity, and merge the windows."""
        grid_shape = compute_grid_shape(image.shape, self.patches)
        windows = make_sliding_windows(grid_shape, self.window, self.stride)
        values = self.encoder.encode_windows(image, grid_shape, windows).values
        dino_features = F.normalize(self.dino(image, grid_shape), dim=-1)
        keys = torch.stack([dino_features[window] for window in windows]).flatten(1, 2)
        similarity = keys @ keys.mT
        logits = _DINO_LOGIT_SCALE * (similarity - _SIMILARITY_THRESHOLD * similarity.mean((1, 2), keepdim=True))
        is_masked = (logits < 0) & ~torch.eye(keys.shape[1], dtype=torch.bool, device=self.device)
        aggregated = logits.masked_fill(is_masked, -torch.inf).softmax(-1) @ values.flatten(1, 2)
        return merge_windows(aggregated.view_as(values), windows, grid_shape)

    def _encode_with_sam(self, image: Image) -> tuple[Tensor, Tensor, GridShape]:
        """Return SAM's image embeddings, the [N, N] affinity of the patches inside the image, and their grid's shape.

        The affinity is SAM's last attention, summed over heads and restricted to patches with similar values.
        """
        config = self.sam.config.vision_config
        attention = self.sam.vision_encoder.layers[-1].attn
        grid_size = config.image_size // config.patch_size
        rows, columns = (max(round(side * grid_size / max(image.shape[:2])), 1) for side in image.shape[:2])
        height = rows * config.patch_size
        width = columns * config.patch_size
        pixels = self.sam_preprocessor.normalise(self.sam_preprocessor.resize(image, height, width))
        pixels = F.pad(pixels, (0, config.image_size - width, 0, config.image_size - height))
        qkv_outputs: list[Tensor] = []
        with attention.qkv.register_forward_hook(lambda _module, _inputs, output: qkv_outputs.append(output)):
            sam_features = self.sam.get_image_embeddings(pixels)
        qkv = qkv_outputs[0][0, :rows, :columns].flatten(0, 1).float()
        queries, keys, values = qkv.unflatten(1, (3, config.num_attention_heads, -1)).unbind(1)

        # SAM adds decomposed relative position embeddings to the logits: one term for rows and one for columns.
        row_indices = torch.arange(rows, device=self.device)
        column_indices = torch.arange(columns, device=self.device)
        row_embeddings = attention.rel_pos_h[row_indices[:, None] - row_indices + grid_size - 1].float()
        column_embeddings = attention.rel_pos_w[column_indices[:, None] - column_indices + grid_size - 1].float()
        weights = qkv.new_zeros(len(qkv), len(qkv))
        for query, key in zip(queries.unbind(1), keys.unbind(1), strict=True):
            query_grid = query.unflatten(0, (rows, columns))
            bias = torch.einsum("yxc,ykc->yxk", query_grid, row_embeddings)[..., None]
            bias = bias + torch.einsum("yxc,xkc->yxk", query_grid, column_embeddings)[..., None, :]
            weights += (query @ key.T * attention.scale + bias.reshape_as(weights)).softmax(1)
        values = F.normalize(values.flatten(1), dim=1)
        similarity = values @ values.T
        is_similar = similarity > (_SIMILARITY_THRESHOLD * similarity.mean(1, keepdim=True)).clamp(max=0.9)
        return sam_features, F.normalize(weights * is_similar, p=1, dim=1), (rows, columns)

    def _refine_segments(self, segments: Segments, sam_features: Tensor) -> Segments:
        word_ids = (segments.embeddings @ self.language.embeddings.T).argmax(1).numpy()[segments.ids]
        regions = []
        for word_id in np.unique(word_ids):
            _, component_ids, statistics, _ = cv2.connectedComponentsWithStats((word_ids == word_id).astype(np.uint8))
            is_large = statistics[1:, cv2.CC_STAT_AREA] >= _MIN_REGION_AREA * word_ids.size
            regions += [component_ids == component_id for component_id in (is_large.nonzero()[0] + 1).tolist()]
        regions.sort(key=np.count_nonzero, reverse=True)  # small masks are drawn last, over those that contain them
        ids = segments.ids.copy()
        embeddings = list(segments.embeddings)
        for start in range(0, len(regions), _PROMPT_BATCH_SIZE):
            batch = regions[start : start + _PROMPT_BATCH_SIZE]
            for region, mask in zip(batch, self._predict_masks(batch, sam_features), strict=True):
                if np.count_nonzero(mask & region) >= _MIN_MASK_IOU * np.count_nonzero(mask | region):
                    ids[mask] = len(embeddings)
                    areas = torch.from_numpy(np.bincount(segments.ids[region], minlength=len(segments.embeddings)))
                    embeddings.append(F.normalize(areas.float() @ segments.embeddings, dim=0))
        return Segments(ids, torch.stack(embeddings))

    def _predict_masks(self, regions: list[np.ndarray], sam_features: Tensor) -> Bool[np.ndarray, "n height width"]:
        """Prompt SAM with each region's bounding box, innermost point and mask."""
        height, width = regions[0].shape
        padded_size = max(height, width)
        boxes = []
        points = []
        for region in regions:
            left, top, box_width, box_height = cv2.boundingRect(region.astype(np.uint8))
            boxes.append([left, top, left + box_width, top + box_height])
            boundary_distance = cv2.distanceTransform(np.pad(region, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
            y, x = divmod(int(boundary_distance.argmax()), width)
            points.append((x, y))
        scale = self.sam.config.vision_config.image_size / padded_size
        masks = torch.from_numpy(np.stack(regions)).to(self.device).to(sam_features.dtype)
        masks = F.pad(masks, (0, padded_size - width, 0, padded_size - height))[:, None]
        mask_logits = F.interpolate(8 * masks - 4, 4 * sam_features.shape[-1], mode="bilinear")
        logits = self.sam(
            image_embeddings=sam_features.expand(len(regions), -1, -1, -1),
            input_boxes=sam_features.new_tensor(boxes)[:, None] * scale,
            input_points=sam_features.new_tensor(points)[:, None, None] * scale,
            input_labels=torch.ones(len(regions), 1, 1, dtype=torch.long, device=self.device),
            input_masks=mask_logits,
            multimask_output=False,
        ).pred_masks[:, 0]
        return (F.interpolate(logits.float(), padded_size, mode="bilinear")[:, 0, :height, :width] > 0).cpu().numpy()
