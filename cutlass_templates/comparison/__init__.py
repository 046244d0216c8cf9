"""`ct.compare`: a whole model in eager, on Inductor and on our backend."""
