"""The only private names that these tests use. Change them here when their modules move."""

from edgespec.bench.runs import Results as BenchmarkRuns
from edgespec.bench.summary import table as benchmark_table
from edgespec.server.head_file import read_head

__all__ = ["BenchmarkRuns", "benchmark_table", "read_head"]
