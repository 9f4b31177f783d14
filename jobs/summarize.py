"""`recam summarize` as a Ray job: ray job submit --working-dir . -- python jobs/summarize.py FLAGS"""

from recam.cli import main

if __name__ == "__main__":
    main("summarize")
