"""Figures of a predicted clip."""

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.geometry.alignment import align_poses
from scene4d.report.boxes import MIN_DRAWN_SCORE, draw_boxes_on_images, draw_tracks, filter_tracks
from scene4d.report.colours import colourise_depth
from scene4d.report.driving import draw_occupancy_top_views, tile_camera_rows
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_depth_colour_bar


def draw_clip_figures(clip: PredictedClip, scene: GaussianScene | None) -> dict[str, FigureImage]:
    """Return figures by caption: the trajectory and tracks, and the dense results of the middle timestamp."""
    world_from_camera = clip.timeline.world_from_camera[:, 0]
    reference_positions = None
    if (global_from_camera := clip.read_reference_poses()) is not None:
        world_from_global = align_poses(global_from_camera[0, 0], world_from_camera[0])
        reference_positions = world_from_global.transform_points(global_from_camera[:, 0, :3, 3])
    tracks = filter_tracks(clip.tracks)
    top_view = draw_tracks(tracks, world_from_camera[:, :3, 3], reference_positions)
    figures = {f"the path from above, and the tracks with a mean score of at least {MIN_DRAWN_SCORE}": top_view}

    index = len(clip) // 2
    if clip.has_output("depth"):
        images = clip.read_images(index).numpy()
        depth = clip.read_depth_maps(index).depth[0]
        figures["images and predicted depth"] = append_depth_colour_bar(
            tile_camera_rows(images, colourise_depth(depth))
        )
        if clip.has_output("boxes"):
            poses = clip.timeline.world_from_camera[index]
            figures["those tracks in the images"] = draw_boxes_on_images(images, clip.camera, poses, tracks[index])
    if clip.has_output("occupancy"):
        grids = [clip.read_occupancy(index).numpy()]
        top_view = draw_occupancy_top_views(grids, clip.spec.occupancy_classes, clip.spec.grid)
        figures["occupancy from above, driving upwards"] = top_view
    if scene is not None:
        time = float(clip.timeline.times[index, 0])
        shifted = scene.render_rig(time, range(len(clip.camera_names)), shift=(0, 1, 0))
        renders = [(255 * colours).byte().cpu().numpy() for colours in (scene.render_leave_one_out(index), shifted)]
        caption = "as recorded, rendered from other timestamps, and from 1 m to the left"
        figures[caption] = tile_camera_rows(images, *renders)
    return {f"{clip.name}: {caption}": figure for caption, figure in figures.items()}
