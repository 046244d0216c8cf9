"""Prints epilogues and parameter structs as C++ or as CuTe DSL."""
