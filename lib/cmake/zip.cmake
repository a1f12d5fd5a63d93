# The zip library, for torch files and .npz.
