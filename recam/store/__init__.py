"""Files on disk and in S3: inputs, results, trained systems and model weights."""
