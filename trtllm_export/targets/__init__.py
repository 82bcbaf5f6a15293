"""A spec and tensors by role to the plan of a format's files. Nothing here reads or writes."""
