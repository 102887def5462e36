"""Studies, which are sets of simulated runs. Each module imports only those that are listed after it.

sweeps.py      plans and executes the runs, with workers.py
study.py       saves a study in a folder, and loads it
report.py      renders it as an HTML page
plots.py       checks a request for a figure, and applies the user's labels, limits and scales
drawing.py     draws each kind of figure
charts.py      selects the data of a figure, and refuses one that has none
canvas.py      gives figures their style and legend, and writes them as reproducible files
overview.py    formats the summary as tables for people
tables.py      views the runs as tables, and summarises them over seeds
baselines.py   finds the case with which each case is compared
cases.py       describes a case: its swept values with their types, its protocol and its label
provenance.py  notes where each profile's figures come from
intervals.py   computes means and paired ratios, with confidence intervals
"""
