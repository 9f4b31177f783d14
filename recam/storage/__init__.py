"""Files on a disk or in S3: the only code that knows the difference."""
