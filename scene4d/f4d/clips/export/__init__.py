"""Export of a predicted clip in the formats of other programs."""
