"""Makes every table and plot of docs/reference/results.md. `python -m benchmarks.results` runs it."""
