"""Opening stored pickles without calling a function that they choose.

`archives` opens what `torch.save` wrote, and `unpickler` runs the pickle in it. That may make the plain data of
`plain_data`, instances of the classes that `ordinary` accepts, and whatever the user has allowed.
"""
