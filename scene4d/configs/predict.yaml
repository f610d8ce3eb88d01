# Turn whole clips into a trajectory, depth, tracks, occupancy and a Gaussian scene.
#
#   scene4d predict checkpoint=FILE data=street clips=[0]
#   scene4d predict checkpoint=FILE input=dashcam.mp4 camera_height=1.3
#   scene4d predict checkpoint=FILE data=nuscenes data.root=DIR data.split=mini_val export=[usual,colmap,video]
#
# One clip's files go in out, and several clips' in out/clips/<name>. The same command with the same out= resumes.
defaults:
  - _self_
  - data: street
  - tracker: full
  - attention: auto
  - experiment: null

out: null # the run directory; null picks outputs/predict/<time>
checkpoint: ??? # a checkpoint file, a training run's directory, or a Hugging Face directory or name
device: auto # every visible GPU, or else the CPU; or cpu, cuda:1, [cuda:0,cuda:2], ... Several devices divide the clips
compile: auto # torch.compile: true, false, or auto for large images on a GPU, unless the job is too short to gain
fp8: false # 8-bit matrix products in the backbone: faster and less exact; for Ada, Hopper and later GPUs
image_size: null # [height, width] of the model's input, in multiples of 28; null is that of its training
clips: null # names or indices in the split, such as [0,scene-0916]; null takes all

input: null # a dashcam video, a directory of images or one image, in place of data
camera_height: 1.4 # of that camera above the road, in metres
field_of_view: null # its horizontal field of view in degrees; null estimates the lens from the motion
input_fps: null # its frames per second; null takes the video's times, or those in the images' names, or else 10

window: 48 # timestamps per window
overlap: 5 # timestamps that consecutive windows share
causal: false # predict and track each timestamp from the window that ends there, and from no later frame
frames: all # or keyframes
stride: 1 # use every n-th of those frames
poses: predicted # or reference: the dataset's own
rig: reference # the camera extrinsics: the known calibration, or predicted: the rig head's
gaussian_interval: 0.25 # seconds between the timestamps whose Gaussians are kept
score: true # false does not read or score the dataset's depth and occupancy
windows_dir: null # null is out/windows. Another run's are assembled, tracked, rendered and exported without the model
stream: false # also write each window's poses and boxes to stream/ as it is predicted

assembly: pose_graph_motion # or pose_graph, stitch_masked (without the sky), stitch
motion_weight: null # of pose_graph_motion's prior; null estimates it from the overlaps. The paper uses 30, at 30 Hz
factors_file: null # a JSON file of loop closures or GNSS fixes for the pose graph
bundle_adjustment: false # refine the trajectory on feature tracks, with the predicted depth as the metric prior

# The trajectory and the tracks are always written.
export: [usual] # usual is those of depth, points, occupancy, gaussians that the model predicts. Also: video, images,
# colmap, ncore, occupancy_frames
export_size: null # [height, width] of the images in colmap and ncore; null is as recorded
export_points: 2000000 # the approximate maximum of points, and of Gaussians, in a file
render: # the views of the exports video and images
  cameras: null # names; null takes all
  times: null # seconds from the clip's start; null takes every timestamp, or follows fps
  fps: null # frames per second; null plays the timestamps in real time
  shift: [0.0, 0.0, 0.0] # translation of the cameras: forward, left and up, in metres
  zoom: 1.0 # the image size, as a multiple of the depth maps'
  sources: 3 # the number of nearest timestamps whose Gaussians make a view, also for the render/ metrics
