"""The benchmark library, which `edgespec bench` and the scripts in benchmarks/ share.

The method is the same throughout. Each server runs on one core, and the devices run on another (`testbed`). A *case*
is one prompt with its sampling settings, and a *contender* is one way to serve it, which becomes one row of a table.
The contenders take turns on each case (`timing`), so that a slow minute on a shared machine slows all of them alike.
"""
