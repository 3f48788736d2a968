"""The search for the cheapest sharding of a graph, and the `Plan` that reports it.

task.py                 what the search is asked, and what it answers
cuts.py, choices.py     reduce the graph to a few variables, each with a list of layouts to choose from
costs.py, pricing.py    give each choice, and each change of layout between two choices, a price in seconds
problem.py, solver.py   find the cheapest choices; they see only arrays, as does `relaxation.py`
search.py               does all that for each candidate mesh
plan.py                 the result as users see and save it; `explain.py` and `page.py` show it
"""
