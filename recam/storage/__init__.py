"""This package reads and writes files on a disk or in S3. It is the only code that knows the difference."""
