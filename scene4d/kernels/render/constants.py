"""The constants of Gaussian splatting. All but the last are gsplat's."""

BLUR_VARIANCE = 0.3  # pixels squared, added to the diagonal of each projected covariance
MIN_ALPHA = 1 / 255  # a smaller contribution is skipped
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4  # a pixel terminates before the Gaussian that would take its transmittance this low
MAX_RADIUS_SIGMAS = 3.33  # at this Mahalanobis distance, a fully opaque Gaussian's alpha is MIN_ALPHA
GUARD_BAND = 0.15  # fraction of the image size, on each side
MIN_OPACITY = 1e-3  # a fit clamps its initial opacities this far inside (0, 1), so that their logits are finite
