"""What a traced step does besides computing tensors, such as assignments and callbacks, which every call must repeat."""
