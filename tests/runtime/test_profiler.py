import torch
from toys import batch, eager_ranks, mlp, regression_step


def test_stages_starts_and_waits_show_by_name(ranks):
    def run():
        model, step = mlp(), eager_ranks(regression_step, pins={"model.*": "R", "x": "S0"})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(model, torch.optim.SGD(model.parameters(), 0.1), batch(0))
        return "\n".join(event.name for event in profile.events() if event.name.startswith("shardwise: "))

    names = ranks(2, run)[0]
    stages = "check the call of", "tracing", "planning", "compiling", "run"
    for name in [*(f"{stage} regression_step" for stage in stages), "update the state", "start all_", "wait for all_"]:
        assert f"shardwise: {name}" in names
    assert "toys.py:" in names
