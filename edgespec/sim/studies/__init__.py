"""Studies, which are sets of simulated runs. Each module imports only those that are listed after it.

sweeps.py   plans and executes the runs, with workers.py
study.py    saves a study in a folder, and loads it
report.py   renders it as an HTML page
plots.py    draws its figures
tables.py   views its runs as tables, and computes confidence intervals
"""
