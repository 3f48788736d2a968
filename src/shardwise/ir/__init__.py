"""The graph that the compiler's stages pass along, and the ways to record, build, rewrite and run one."""
