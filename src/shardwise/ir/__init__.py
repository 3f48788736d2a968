"""The functional graph that the stages pass along, and the ways to record, build and run one."""
