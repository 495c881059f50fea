"""Many models to many backends, resumably, each in a process of its own. The parent never imports torch to resume."""

from exportkit.batch.jobs import Job, read_jobs
from exportkit.batch.results import Result
from exportkit.batch.runner import convert

__all__ = ["Job", "Result", "convert", "read_jobs"]
