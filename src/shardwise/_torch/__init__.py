"""Every private name of torch that shardwise uses, and every patch that it makes to torch.

Private names change between releases. Keeping them here means that one folder has to follow, and the tests in the
`test_torch_contracts.py` files say which assumption a new release has broken. `patching.py` lists the patches that last
for the whole process.
"""
