"""Foundation4D on one hand-held camera: the window predictor of FreeOcc's feed-forward back end."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float

from scene4d.datamodules.driving.pixels import resize_image
from scene4d.f4d.checkpoints import load_model
from scene4d.geometry.cameras import Camera
from scene4d.io.driving import DrivingSample
from scene4d.io.indoor import Frame
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError


class MonocularPredictor:
    """Predicts depth and poses for a window of frames.

    Args:
        checkpoint: A Foundation4D checkpoint that was trained with the task geo.
        interval: Seconds between frames, as given to the model. Their own times are ignored, because the frames were
            selected by motion.
        device: Where the model runs. It moves there at the first prediction.
    """

    protocol_name = "MonocularPredictor"

    def __init__(self, checkpoint: str | Path, interval: float = 0.5, device: Device = "auto") -> None:
        if not interval > 0:
            raise UserError(f"slam.predictor.interval must be > 0, got {interval!r}.")
        self.interval = interval
        self.device = resolve_device(device)
        self._has_explicit_device = device != "auto"
        self.model = load_model(checkpoint)
        if "geo" not in self.model.tasks:
            raise UserError(f"{checkpoint} has no depth and pose heads: it was trained without the task geo.")

    def set_device(self, device: Device) -> None:
        """Use the command's `device=`, unless the predictor was built with a device of its own."""
        if not self._has_explicit_device:
            self.device = resolve_device(device)

    def __call__(
        self, frames: Sequence[Frame]
    ) -> tuple[Float[np.ndarray, "t h w"], Float[np.ndarray, "t h w"], Float[np.ndarray, "t 4 4"]]:
        """Return z-depth and its confidence at the model's image size, and `world_from_camera`."""
        self.model.to(self.device)
        height, width = self.model.architecture.image_size
        frame_indices = torch.arange(len(frames))
        sample = DrivingSample(
            images=torch.stack([resize_image(frame.image, (height, width)) for frame in frames])[:, None],
            camera=Camera.stack([frames[0].camera.resize(width, height)]),
            vehicle_from_camera=torch.eye(4)[None],
            times=frame_indices[:, None] * float(self.interval),
            label_times=frame_indices * float(self.interval),
            start_us=torch.tensor(0),
            clip=torch.tensor(0),
            frames=frame_indices,
        )
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
            prediction = self.model(DrivingSample.stack([sample]).to(self.device), tasks=("geo",))[0]
        confidence = prediction.dense.confidence
        if prediction.dense.foreground_probability is not None:
            confidence = confidence * prediction.dense.foreground_probability
        outputs = (prediction.dense.depth, confidence, prediction.world_from_camera)
        depth_array, confidence_array, poses = (output[:, 0].float().cpu().numpy() for output in outputs)
        return depth_array, confidence_array, poses
