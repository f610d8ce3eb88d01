"""The Waymo Open Dataset, v2 Parquet and v1 TFRecord, without TensorFlow."""
