"""Files and sensors to columnar batches."""
