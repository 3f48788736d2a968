"""Files: checkpoints, exported packages and safetensors."""
