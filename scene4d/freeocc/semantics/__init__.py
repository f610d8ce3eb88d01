"""Layer 3: language-aligned embeddings for the pixels of a keyframe, and for text."""
