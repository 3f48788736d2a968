"""The adapters behind `sw.hf`, for transformers, TRL, PEFT, diffusers and Accelerate."""
