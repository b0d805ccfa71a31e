"""The tools for users' own data and machines. None builds on the experiments."""
