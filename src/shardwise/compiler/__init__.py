"""The compiler, which turns a traced step and its options into a program that can run, and the Plan of that program.

It knows nothing of live tensors or of the job. `compilation.py` is the entry, and `pipeline.py` lists the passes.
"""
