"""Selection of the frames of a clip that form a window."""

from dataclasses import dataclass

import numpy as np

from scene4d.datamodules.driving.source import Clip

MAX_LOOK_AHEAD_S = 0.5  # how long after a window's last frame a frame may be held out
_CLOCK_TOLERANCE = 1.1  # widens time limits, since real frame periods jitter


@dataclass(frozen=True)
class Window:
    """Frame indices within one clip.

    Attributes:
        clip: Index into the source's clips.
        frames: The model's input frames.
        held_out: Frames that are only rendering targets.
        scored: For each input frame, whether this window's prediction is scored; None in training.
    """

    clip: int
    frames: tuple[int, ...]
    held_out: tuple[int, ...] = ()
    scored: tuple[bool, ...] | None = None


def get_required_frame_count(length: int, hold_out: bool) -> int:
    """Return the number of frames that a clip needs for a training window of `length` timestamps."""
    return length + 2 * hold_out


def sample_random_window(
    clip_index: int,
    clip: Clip,
    length: int,
    max_stride: float,
    hold_out: bool,
    rng: np.random.Generator,
    anchor_frame: int | None = None,
) -> Window:
    """Sample evenly spaced frames, with a keyframe among them where that is possible.

    Args:
        clip_index: The index of `clip` in its source.
        clip: Has at least `get_required_frame_count(length, hold_out)` frames.
        length: The number of input frames.
        max_stride: Longest interval between input frames, in seconds. Adjacent frames are always allowed.
        hold_out: Whether to hold out two more frames: one inside the window and one shortly after it.
        rng: The source of randomness.
        anchor_frame: A frame to have among the inputs, or as near to one as the clip allows.
    """
    frame_count = len(clip.times_us)
    period_s = float(np.median(np.diff(clip.times_us))) / 1e6 if frame_count > 1 else 1.0
    stride_limit_by_time = int(max_stride * _CLOCK_TOLERANCE / period_s)
    stride_limit_by_clip = (frame_count - 1 - hold_out) // max(length - 1, 1)
    stride = int(rng.integers(1, max(min(stride_limit_by_time, stride_limit_by_clip), 1) + 1))
    input_offsets = list(range(0, length * stride, stride))
    held_out_offsets = []
    if hold_out:
        if stride == 1 or length == 1:  # no frame lies between the inputs, so span one more and remove it
            input_offsets = list(range(length + 1))
            held_out_offsets.append(input_offsets.pop(rng.integers(1, max(length, 2))))
        else:
            held_out_offsets.append(input_offsets[rng.integers(length - 1)] + int(rng.integers(1, stride)))
        last_offset = max(input_offsets + held_out_offsets)
        look_ahead_limit = min(int(MAX_LOOK_AHEAD_S * _CLOCK_TOLERANCE / period_s), frame_count - 1 - last_offset)
        held_out_offsets.append(last_offset + int(rng.integers(1, max(look_ahead_limit, 1) + 1)))
    starts = np.arange(frame_count - max(input_offsets + held_out_offsets))
    candidate_frames = starts[:, None] + input_offsets
    if anchor_frame is None:
        preferred_starts = starts[clip.is_keyframe[candidate_frames].any(1)]
    else:
        anchor_distances = np.abs(candidate_frames - anchor_frame).min(1)
        preferred_starts = starts[anchor_distances == anchor_distances.min()]
    start = int(rng.choice(preferred_starts if len(preferred_starts) else starts))
    frames = tuple(start + offset for offset in input_offsets)
    held_out = tuple(start + offset for offset in held_out_offsets)
    return Window(clip_index, frames, held_out)


def make_covering_windows(clip_index: int, clip: Clip, length: int, overlap: int, hold_out: bool) -> list[Window]:
    """Return windows of `length` keyframes that share `overlap` of them, and score each keyframe exactly once."""
    keyframes = np.flatnonzero(clip.is_keyframe).tolist()
    if not keyframes:
        return []
    last_start = max(len(keyframes) - length, 0)
    windows = []
    last_scored_frame = -1
    for start in [*range(0, last_start, max(length - overlap, 1)), last_start]:
        frames = keyframes[start : start + length]
        held_out = _select_held_out_frames(clip, frames) if hold_out else ()
        scored = tuple(frame > last_scored_frame for frame in frames)
        windows.append(Window(clip_index, tuple(frames), held_out, scored))
        last_scored_frame = frames[-1]
    return windows


def _select_held_out_frames(clip: Clip, frames: list[int]) -> tuple[int, ...]:
    """Return the median unused frame inside the window and the median frame shortly after it, where they exist."""
    frames_inside = np.setdiff1d(np.arange(frames[0], frames[-1]), frames)
    delays_s = (clip.times_us - clip.times_us[frames[-1]]) / 1e6
    frames_after = np.flatnonzero((delays_s > 0) & (delays_s <= MAX_LOOK_AHEAD_S * _CLOCK_TOLERANCE))
    return tuple(
        int(candidates[len(candidates) // 2]) for candidates in (frames_inside, frames_after) if len(candidates)
    )
