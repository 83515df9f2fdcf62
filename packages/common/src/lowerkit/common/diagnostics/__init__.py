"""Tools that lower a model several times: the comparison with stock ExecuTorch, and rule bisection."""
