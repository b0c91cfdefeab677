"""The generated operators under other libraries' names, signatures and result shapes: a module for each library."""
