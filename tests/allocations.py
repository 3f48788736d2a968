"""Measuring the memory of CPU tensors."""

from torch.profiler import ProfilerActivity, profile


def allocations_of(work):
    """For each allocation that `work` makes, its bytes, and the bytes that `work` then holds in all."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held, found = 0, []
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        if event.nbytes() > 0:
            found.append((event.nbytes(), held))
    return found


def most_allocated(work):
    return max(held for _, held in allocations_of(work))
