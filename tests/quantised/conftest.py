import pytest
from rank_pool import RankPools


@pytest.fixture(scope="module")
def ranks(_templates):
    """Ranks of their own, which have the libraries imported."""
    _templates.preload(
        "bitsandbytes", "torchao.quantization", "torchao.optim", "peft", "transformers.models.llama.modeling_llama"
    )
    pools = RankPools(_templates)
    yield pools
    pools.close()
