"""JavaScript that corrects some behaviours of viser 1.1's web client. `pyproject.toml` bounds its version."""

CLIENT_PATCHES = r"""
if (window.scene4dIsPatched) return;  // the script is sent again when the page reconnects
window.scene4dIsPatched = true;

// viser applies a pose in the frame in which it arrives, but geometry only in the next, after React's commit. On a
// slow page, cameras and labels would then lead the boxes by a whole update. Postpone each pose by one frame.
const viewer = window.__viserMutable;
const postponedMessages = new WeakSet();
const isNewPose = (message) =>
  ["SetPositionMessage", "SetOrientationMessage"].includes(message.type) &&
  message.name.startsWith("/world") &&
  !postponedMessages.has(message);
viewer.messageQueue.splice = function (...parameters) {  // the render loop takes each frame's messages with splice
  const messages = Array.prototype.splice.apply(this, parameters);
  const poses = messages.filter(isNewPose);
  const dueMessages = messages.filter((message) => !isNewPose(message));
  poses.forEach((pose) => postponedMessages.add(pose));
  this.unshift(...poses);
  if (poses.length) viewer.requestRender();
  dueMessages.filter((message) => message.name === "/world").forEach(applyWorldPose);
  viewer.scene.onBeforeRender = adjustMaterials;
  return dueMessages;
};

function adjustMaterials() {
  // A mesh with vertex colours gets glTF's default material, a metal, which is nearly black without an environment.
  viewer.nodeRefFromName["/world/Mesh"]?.traverse((node) => {
    if (node.material) node.material.metalness = 0;
  });
  // viser's meshes and lines are always depth-tested, and Gaussians are blended over them, which hides small matches.
  viewer.nodeRefFromName["/world/Matches"]?.traverse((node) => {
    if (!node.material) return;
    Object.assign(node.material, { depthTest: false, transparent: true });
    node.renderOrder = 10000.5;  // after the Gaussians, and before the labels
  });
}

// Labels are placed by their parent's world matrix before three.js updates it, which would be the previous frame's.
function applyWorldPose(message) {
  const node = viewer.nodeRefFromName["/world"];
  if (!node) return;
  if (message.type === "SetPositionMessage") node.position.set(...message.position);
  if (message.type === "SetOrientationMessage") node.quaternion.set(...message.wxyz.slice(1), message.wxyz[0]);
  node.updateMatrixWorld(true);
}

// viser orbits the camera on arrow keys that reach the document from anything but a form field, such as a slider.
document.documentElement.addEventListener("keydown", (event) => {
  if (event.key.startsWith("Arrow") && event.target.closest(".mantine-Slider-root")) event.stopPropagation();
});

// A number field parses "-0", the start of "-0.5", and rewrites it as "0". Hide such prefixes from the field.
document.addEventListener("input", (event) => {
  if (event.target.matches(".mantine-NumberInput-input") && /^-0*\.?0*$/.test(event.target.value)) {
    event.stopPropagation();
  }
}, { capture: true });
"""
