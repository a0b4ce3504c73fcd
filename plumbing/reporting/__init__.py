"""The output of evaluate.py, rephrase.py and compare.py: result files, tables and plots."""
