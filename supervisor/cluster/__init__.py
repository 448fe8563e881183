"""A job on several hosts. One supervisor coordinates it, and those on other hosts are members."""
