"""The benchmark library, which `edgespec bench` and the scripts in benchmarks/ share."""
