"""Making a model's first weights already sharded, so that no rank holds all of them."""
