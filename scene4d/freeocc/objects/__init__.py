"""Persistent object instances: their segmentation, ids, boxes and crop embeddings."""
