"""From a function and its state to one functional graph, traced on fake tensors."""
