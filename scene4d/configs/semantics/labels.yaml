# Label images saved by a closed-set model, one PNG per frame, numbered like its colour image.
_target_: scene4d.freeocc.semantics.saved.LabelImages
labels_dir: null # the directory of the PNG files; null uses the ground-truth labels of a generated room
names: null # class names by pixel value; null reads classes.txt in labels_dir. 255 is unlabelled
rename: null # renames or merges classes, such as {desk:table,shelves:furniture}
