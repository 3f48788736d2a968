"""A traced step and its options to a program that can run, and its Plan. It knows no live tensor and no job."""
