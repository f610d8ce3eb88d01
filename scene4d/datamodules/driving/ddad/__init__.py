"""DDAD, and other datasets in the format of its toolkit, DGP."""
