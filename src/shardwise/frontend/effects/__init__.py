"""What a traced step does besides computing tensors, such as assignments and callbacks. Every call repeats it."""
