"""The comparisons that `edgespec bench` leaves out. docs/reference/performance.md has the method and the results."""
