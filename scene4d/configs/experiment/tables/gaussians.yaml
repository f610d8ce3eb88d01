title: Foundation4D, Table 15. Gaussian reconstruction
verb: eval
generated: windows
set: [experiment=f4d/pai]
differs: [other data and weights (the paper's are not public)]
columns: {PSNR: render/psnr, SSIM: render/ssim, static PSNR: render/psnr_static, dynamic PSNR: render/psnr_dynamic}
rows:
  instant_nurec: {label: Instant NuRec, published: {PSNR: "22.66", SSIM: "0.78"}}
  reference: {label: true poses and tracks, set: [poses=reference, tracks=reference], published: {PSNR: "24.02"}}
  predicted: {label: predicted poses and tracks, set: [], published: {PSNR: "23.94", SSIM: "0.80"}}
