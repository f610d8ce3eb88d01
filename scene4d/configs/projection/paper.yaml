# The paper's equations as they stand. A surface between two voxel centres can be missed.
_target_: scene4d.freeocc.projection.rules.Paper
