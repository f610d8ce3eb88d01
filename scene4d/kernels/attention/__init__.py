"""QK LayerNorm, 2D RoPE and attention from packed QKV."""
