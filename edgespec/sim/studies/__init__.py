"""Sets of simulator runs: sweeps, the folders that store them, plots and reports."""
