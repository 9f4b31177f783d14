"""Train and score cloze readers for SemEval-2021 Task 4 (ReCAM) on Ray.

The commands and the files that they write are the public interface. The modules are internal.
"""

__version__ = "0.1.0"
