"""The comparison of a claimed gradient with the true one. It knows no library and no user's code.

Start at `problem.py`. `search.py` looks for a wrong element, and `verdict.py` writes the report.
"""
