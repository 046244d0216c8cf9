"""Templates, and the C++ that they print."""
