"""Published estimates, reproduced with `tl.tasks.estimate`. Each module says where its data is.

cd contrib/examples && python -m estimates.garch dem2gbp.csv
"""
