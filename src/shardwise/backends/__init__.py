"""Ways to run a lowered program: simulated ranks in one process, eager operators, or Inductor's kernels."""
