"""The map follows the scene: objects that arrive, objects that leave, people who walk by, and a long stay."""

import copy
import dataclasses
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.moving_objects import CROSSINGS
from benchmarks.revisits import count_trace_voxels
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.projection.projector import project
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import SlamUpdate
from scene4d.freeocc.slam.saved import DroidRun, Mast3rRun
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.alignment import fit_umeyama
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.io.occupancy import FREE, OCCUPIED
from tests.support.rooms import FakeSlam, build_mapper, create_mapper, renumber_frames
from tests.support.saved_runs import write_droid_run, write_mast3r_run

CAMERA_HEIGHT_M = 0.9
OBJECT_LABEL = CLASSES.index("plant")


@cache
def get_empty_room(width=200):
    """Return a room without its table, chairs and plant, and the centre of its floor."""
    room = Room(seed=3, frames=1, width=width)
    removed_labels = [CLASSES.index(name) for name in ("table", "chair", "red cup", "yellow cup", "plant")]
    room.scene = room.scene[~np.isin(room.scene[:, raycast.LABEL], removed_labels)]
    return room, room.scene[0, :3] + [0, 0, room.scene[0, raycast.HALF_Z]]


def make_box(x, y, size):
    """Return the [2, 3] bounds of a box that stands on the floor, at (x, y) from the room's centre."""
    _, floor_centre = get_empty_room()
    return floor_centre + [x, y, 0] + np.array([[-0.5, -0.5, 0], [0.5, 0.5, 1]]) * size


def render_frame(boxes=(), x=-1.5, y=0.0, yaw=0.0, width=200):
    """Render the room and `boxes` from (x, y), looking along +x rotated by `yaw`, and 17 degrees down."""
    empty_room, floor_centre = get_empty_room(width)
    room = copy.copy(empty_room)
    shapes = [
        raycast.make_shape(box.mean(0), box[1] - box[0], OBJECT_LABEL, (0.8, 0.3, 0.1), grain=0.1) for box in boxes
    ]
    room.scene = np.array([*room.scene, *shapes], np.float32)
    room._labels = np.append(room.scene[:, raycast.LABEL], 255).astype(np.uint8)
    pose = make_pose_from_twist(np.array([*(np.add(floor_centre, [x, y, CAMERA_HEIGHT_M])), 0, 0, yaw]))
    pose = pose @ make_pose_from_twist(np.array([0, 0, 0, 0, 0.3, 0]))
    pose[:3, :3] = pose[:3, :3] @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
    room.poses = {0: pose}
    return room[0]


def render_sweep(get_boxes, frame_count=12, y=0.0):
    """Render a camera that moves 4 cm sideways and pans by 0.6 degrees in each frame."""
    return [render_frame(get_boxes(step), y=y + 0.04 * step - 0.2, yaw=0.01 * step) for step in range(frame_count)]


def add_sensor_noise(frame, rng, scale=1.0):
    """Add the axial noise of a Kinect (Nguyen et al., 2012), 3% missing pixels and 0.3% outliers."""
    depth = frame.depth + scale * rng.normal(size=frame.depth.shape) * (0.0012 + 0.0019 * (frame.depth - 0.4) ** 2)
    depth = np.where(rng.random(depth.shape) < 0.003, rng.uniform(0.5, 7, depth.shape), depth)
    return dataclasses.replace(frame, depth=(depth * (rng.random(depth.shape) > 0.03)).astype(np.float32))


def add_frames(mapper, frames):
    for frame in frames:
        mapper.add(dataclasses.replace(frame, index=mapper.next_frame_index, time=mapper.next_frame_index / 30))


def select_box_states(occupancy, box, margin=0.04, world_from_map=np.eye(4)):  # noqa: B008
    """Return the states of the voxels whose centres are within `margin` of `box` and over 15 cm above its base."""
    centres = occupancy.grid.compute_centres(dtype=torch.float64).numpy() @ world_from_map[:3, :3].T
    centres += world_from_map[:3, 3]
    is_inside = ((centres > box[0] - margin) & (centres < box[1] + margin)).all(-1)
    return occupancy.state[is_inside & (centres[..., 2] > box[0, 2] + 0.15)]


def select_floor_plan_states(scene_map, box, margin=0.03):
    plan = build_floor_plan(scene_map)
    corners = box @ plan.map_from_world[:2, :3].T + plan.map_from_world[:2, 3] + [[-margin], [margin]]
    (left, bottom), (right, top) = np.rint((corners - plan.origin) / plan.resolution).astype(int)
    return plan.state[left:right, bottom:top]


def count_gaussians_in(scene_map, bounds):
    centres = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
    return int(((centres > bounds[0] - 0.03) & (centres < bounds[1] + 0.03)).all(1).sum())


@pytest.mark.parametrize("make_slam", [GivenPoses, KeyframeSlam, FakeSlam])
def test_obstacle_before_parked_camera_is_occupied_within_five_frames_and_cleared_again(make_slam):
    box = make_box(0.2, 0.1, np.array([0.4, 0.4, 0.5]))
    empty_frame = render_frame()
    world_from_map = empty_frame.world_from_camera if make_slam is KeyframeSlam else np.eye(4)
    with create_mapper(make_slam()) as mapper:
        add_frames(mapper, [empty_frame] * 15)
        assert (select_box_states(mapper.occupancy(), box, world_from_map=world_from_map) == FREE).all()
        initial_map = mapper.map.copy()

        add_frames(mapper, [render_frame([box])] * 5)
        occupancy = mapper.occupancy()
        assert (select_box_states(occupancy, box, world_from_map=world_from_map) == OCCUPIED).sum() >= 30
        assert not (select_box_states(occupancy, box, -0.08, world_from_map) == FREE).any()
        np.testing.assert_array_equal(occupancy.state, project(mapper.map, occupancy.grid, device="cpu").state)
        assert len(mapper.query("plant")) == 1

        add_frames(mapper, [empty_frame] * 5)
        assert (select_box_states(mapper.occupancy(), box, world_from_map=world_from_map) == FREE).all()
        assert mapper.query("plant") == []
        assert len(mapper.map.keyframes) == len(initial_map.keyframes)
        assert len(mapper.map.embeddings) == len(initial_map.embeddings)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from([(0.15, 0.15, 0.25), (0.06, 0.06, 1.0), (0.5, 0.8, 0.3)]), st.booleans())
def test_new_obstacle_survives_finish_and_reaches_the_floor_plan(seed, size, is_parked):
    rng = np.random.default_rng(seed)
    box = make_box(rng.uniform(-0.1, 0.5), rng.uniform(-0.3, 0.3), np.array(size))
    frames = render_sweep(lambda step: [box] * (step >= 12), 12 if is_parked else 17)
    if is_parked:
        frames += [render_frame([box], y=0.24, yaw=0.11)] * 5

    mapper = build_mapper(renumber_frames(add_sensor_noise(frame, rng) for frame in frames), semantics=None)

    assert (select_box_states(mapper.occupancy(), box) == OCCUPIED).any()
    states = select_floor_plan_states(mapper.map, box)
    assert (states == OCCUPIED).any(0).mean() > 0.7  # a barrier across its width


@pytest.mark.parametrize("make_slam", [GivenPoses, FakeSlam], ids=["shared frame", "registered"])
def test_second_visit_clears_an_object_that_has_gone(tmp_path, make_slam):
    rng = np.random.default_rng(0)
    box = make_box(0.2, 0.0, np.array([0.4, 0.4, 0.4]))
    first_visit = [add_sensor_noise(frame, rng) for frame in render_sweep(lambda step: [box])]
    save_map(tmp_path / "map.safetensors", build_mapper(renumber_frames(first_visit)).map)
    assert (select_floor_plan_states(load_map(tmp_path), box) == OCCUPIED).mean() > 0.5

    second_visit = [add_sensor_noise(frame, rng) for frame in render_sweep(lambda step: [], 6, y=0.13)]
    mapper = build_mapper(renumber_frames(second_visit), make_slam(), scene_map=load_map(tmp_path))

    states = select_box_states(mapper.occupancy(), box)
    assert not (states == OCCUPIED).any()
    assert (states == FREE).mean() > 0.95  # missing pixels leave a few voxels unknown
    assert (select_floor_plan_states(mapper.map, box) == FREE).all()
    assert mapper.query("plant") == []


@pytest.mark.parametrize("step_m", [0.04, 0.25])
@pytest.mark.parametrize("is_parked", [True, False])
def test_walking_person_leaves_no_trace(is_parked, step_m):
    people = [[make_box(0, y, np.array([0.3, 0.45, 1.75]))] for y in np.arange(-1.6, 1.7, step_m)]
    scenes = [[]] * 2 + people + [[]] * 4
    offsets = np.linspace(0, 0 if is_parked else 0.5, len(scenes))
    swept_volume = make_box(0, 0, np.array([0.3, 2.6, 1.75]))  # furniture stands beyond it
    swept_volume[0, 2] += 0.16  # at 2 m, anything under 13 cm is within the tolerances of the floor
    mapper = create_mapper(semantics=None)

    add_frames(mapper, [render_frame(boxes, x=offset - 2) for boxes, offset in zip(scenes, offsets, strict=True)])

    if is_parked:
        assert count_gaussians_in(mapper.map, swept_volume) == 0
    mapper.finish()
    # A camera that advances loses sight of the person's top edge, so no later frame can test a few Gaussians there.
    assert count_gaussians_in(mapper.map, swept_volume) <= (0 if is_parked else 2)
    if is_parked:
        assert not (select_box_states(mapper.occupancy(), swept_volume) == OCCUPIED).any()
        assert not (select_floor_plan_states(mapper.map, swept_volume) == OCCUPIED).any()


def test_floor_under_a_new_overhanging_obstacle_is_not_free():
    box = make_box(0.4, 0, np.array([0.4, 0.4, 0.4])) + np.array([0, 0, 0.7])  # its top is above the camera
    scene_map = build_mapper(renumber_frames([render_frame()] + [render_frame([box])] * 5)).map
    states = select_floor_plan_states(scene_map, box)
    assert (states == OCCUPIED).any(0)[1:-1].all()  # the outer columns are the margin
    assert (states == FREE).mean() < 0.4  # it is taken to be only as deep as its visible part is high


def test_obstacle_that_only_two_frames_show_is_kept():
    box = make_box(0.2, 0.1, np.array([0.4, 0.4, 0.5]))
    frames = [render_frame(yaw=0.1), render_frame([box], y=0.3), render_frame([box], y=-0.3), render_frame(yaw=2)]
    assert count_gaussians_in(build_mapper(renumber_frames(frames)).map, box) > 500


def test_person_in_front_of_missing_depth_is_cleared():
    def render_short_range_frame(boxes):
        frame = render_frame(boxes)
        return dataclasses.replace(frame, depth=frame.depth * (frame.depth < 2.5))

    person = make_box(0, 0, np.array([0.3, 0.45, 1.75]))
    mapper = create_mapper()
    add_frames(mapper, [render_short_range_frame([])] + [render_short_range_frame([person])] * 5)
    assert (select_box_states(mapper.occupancy(), person) == OCCUPIED).sum() > 50
    add_frames(mapper, [render_short_range_frame([])] * 5)
    assert not (select_box_states(mapper.occupancy(), person) == OCCUPIED).any()


def test_depth_beyond_max_depth_clears_an_object():
    box = make_box(-0.3, 0, np.array([0.4, 0.4, 1.2]))
    mapper = create_mapper(max_depth=1.8)
    add_frames(mapper, [render_frame([box])] + [render_frame()] * 4)
    assert not (select_box_states(mapper.occupancy(), box) == OCCUPIED).any()


def test_missing_depth_does_not_erase_a_wall():
    frame = render_frame()
    half_blind_frame = dataclasses.replace(frame, depth=frame.depth * (np.arange(200) < 100))
    mapper = create_mapper()
    add_frames(mapper, [frame])
    gaussian_count = len(mapper.map.gaussians)
    add_frames(mapper, [half_blind_frame] * 10)
    assert len(mapper.map.gaussians) == gaussian_count


@pytest.mark.parametrize(("make_slam", "noise_scale"), [(GivenPoses, 2), (FakeSlam, 1)])
def test_long_noisy_stay_with_visitors_neither_grows_the_map_nor_erodes_it(make_slam, noise_scale):
    rng = np.random.default_rng(0)
    empty_frame = render_frame()
    visit = [render_frame([make_box(0, y, np.array([0.3, 0.45, 1.75]))]) for y in (-0.6, -0.3, 0, 0, 0, 0.4)]
    mapper = create_mapper(make_slam())
    add_frames(mapper, [add_sensor_noise(empty_frame, rng, noise_scale) for _ in range(10)])
    initial_map = mapper.map.copy()
    initial = mapper.occupancy()

    add_frames(mapper, [add_sensor_noise(frame, rng, noise_scale) for frame in (visit + [empty_frame] * 14) * 6])

    assert len(mapper.map.keyframes) <= len(initial_map.keyframes) + 1
    assert len(mapper.map.gaussians) <= 1.02 * len(initial_map.gaussians)
    assert len(mapper.map.embeddings) <= len(initial_map.embeddings) + 3
    is_surface = project(build_mapper([empty_frame]).map, initial.grid, device="cpu").state == OCCUPIED
    final_state = project(mapper.map, initial.grid, device="cpu").state
    assert (final_state[is_surface & (initial.state == OCCUPIED)] == OCCUPIED).mean() > 0.995


def test_obstacle_from_an_observation_follows_a_pose_correction():
    class ObservingSlam(FakeSlam):
        def track(self, frame):
            return SlamUpdate(observations=[frame]) if frame.index else SlamUpdate([frame])

    box = make_box(0.2, 0.1, np.array([0.4, 0.4, 0.5]))
    frames = renumber_frames([render_frame()] + [render_frame([box])] * 4)
    corrected_pose = make_pose_from_twist(np.array([1.0, 0, 0, 0, 0, 0.3])) @ frames[0].world_from_camera
    scene_map = build_mapper(frames, ObservingSlam(final_update=SlamUpdate(moved={0: corrected_pose}))).map
    assert [keyframe.is_partial for keyframe in scene_map.keyframes] == [False, True]
    np.testing.assert_allclose(scene_map.world_from_cameras, [corrected_pose] * 2, atol=1e-9)


def test_reading_the_map_does_not_change_the_result():
    frames = render_sweep(lambda step: [make_box(0, 0.1 * step - 0.8, np.array([0.3, 0.45, 1.75]))], 16)
    polled = create_mapper(KeyframeSlam(), voxel_size=0.32)
    for frame in renumber_frames(frames):
        polled.add(frame)
        if frame.index % 3 == 0:
            polled.occupancy()
    polled.finish()
    expected = build_mapper(renumber_frames(frames), KeyframeSlam()).map
    torch.testing.assert_close(vars(polled.map.gaussians), vars(expected.gaussians), rtol=0, atol=0)


@pytest.fixture
def real_frames(real_data):
    return list(open_recording(real_data / "indoor/hololens")[:30])


def draw_cube(frame, bounds):
    """Ray-cast the axis-aligned box `bounds` into the frame's depth."""
    rays = frame.camera.compute_rays().numpy() @ frame.world_from_camera[:3, :3].T
    slab_depths = (bounds - frame.world_from_camera[:3, 3])[:, None, None] / rays
    entry = slab_depths.min(0).max(-1)
    is_hit = (entry < slab_depths.max(0).min(-1)) & (entry > 0.2) & ((entry < frame.depth) | (frame.depth == 0))
    return dataclasses.replace(frame, depth=np.where(is_hit, entry, frame.depth).astype(np.float32))


def test_real_recording_gains_a_parked_obstacle_and_loses_a_removed_one(real_frames):
    bounds = real_frames[20].world_from_camera[:3] @ [0, 0, 0.8, 1] + np.array([[-0.15], [0.15]])
    cube_frames = [draw_cube(frame, bounds) for frame in real_frames]
    one_face_count = (0.3 / 0.02) ** 2

    parked_map = build_mapper(renumber_frames(real_frames[:21] + [cube_frames[20]] * 5), semantics=None).map
    assert count_gaussians_in(parked_map, bounds) > 2 * one_face_count

    first_visit_map = build_mapper(cube_frames, semantics=None).map
    assert count_gaussians_in(first_visit_map, bounds) > 2 * one_face_count
    assert count_gaussians_in(build_mapper(real_frames, semantics=None, scene_map=first_visit_map).map, bounds) == 0


@pytest.mark.parametrize(("first_index", "crossing_name"), [(0, "fast"), (150, "slow"), (230, "ahead")])
def test_passer_by_in_a_real_recording_leaves_no_trace(real_data, first_index, crossing_name):
    static_frames = list(open_recording(real_data / "indoor/hololens", check=False)[first_index : first_index + 30])
    assert count_trace_voxels(static_frames, CROSSINGS[crossing_name]) == 0


def test_person_who_walks_in_and_stops_stays_in_the_map():
    positions = [*np.arange(-1.2, 0, 0.15), *[0.0] * 6]
    people = [[]] * 2 + [[make_box(0, y, np.array([0.3, 0.45, 1.75]))] for y in positions]
    frames = [render_frame(boxes, x=0.03 * step - 2.2) for step, boxes in enumerate(people)]

    scene_map = build_mapper(renumber_frames(frames), semantics=None).map

    front_face_count = 0.45 * 1.0 / 0.02**2  # of the lowest metre, which is always in view
    assert count_gaussians_in(scene_map, people[-1][0]) > 0.9 * front_face_count
    assert count_gaussians_in(scene_map, make_box(0, -0.8, np.array([0.3, 0.8, 1.5])) + np.array([0, 0, 0.2])) == 0


@cache
def get_changing_sweep():
    """Return the frames of a sideways sweep, a box that leaves halfway, and one that arrives then."""
    leaving_box = make_box(0.2, -0.45, np.array([0.4, 0.4, 0.6]))
    arriving_box = make_box(0.2, 0.45, np.array([0.4, 0.4, 0.6]))
    positions = np.concatenate([np.linspace(-0.4, 0.4, 7), np.linspace(0.35, -0.45, 7)])
    frames = [
        render_frame([leaving_box if step < 7 else arriving_box], y=y, width=224) for step, y in enumerate(positions)
    ]
    return renumber_frames(frames), leaving_box, arriving_box


@pytest.mark.parametrize(
    ("back_end", "mode"),
    [("given", "mono"), ("droid", "mono"), ("droid", "rgbd"), ("mast3r", "mono"), ("mast3r", "rgbd")],
)
def test_scene_changes_reach_a_map_that_is_built_at_the_end(tmp_path, back_end, mode):
    frames, leaving_box, arriving_box = get_changing_sweep()
    frames = [dataclasses.replace(frame, name=f"{frame.index:02}") for frame in frames]
    if back_end == "given":
        slam = GivenPoses(mode)
    elif back_end == "droid":
        slam = DroidRun(write_droid_run(tmp_path / "run.pth", frames, range(len(frames))), 1, mode)
    else:
        slam = Mast3rRun(write_mast3r_run(tmp_path, frames, [frame.time for frame in frames]), mode)

    mapper = build_mapper(frames, slam, semantics=None)

    trajectory = mapper.trajectory()
    estimated = torch.tensor(np.array(list(trajectory.values())))
    expected = torch.tensor(np.array([frames[index].world_from_camera for index in trajectory]))
    world_from_map = fit_umeyama(
        estimated[:, :3, 3], expected[:, :3, 3], fallback_rotation=expected[0, :3, :3] @ estimated[0, :3, :3].T
    )
    scene_map = mapper.map.transform(world_from_map)
    above_floor = np.array([[0, 0, 0.2], [0, 0, 0]])
    assert count_gaussians_in(scene_map, arriving_box + above_floor) > 0.5 * 0.4 * 0.4 / scene_map.spacing**2
    assert count_gaussians_in(scene_map, leaving_box + above_floor) == 0
