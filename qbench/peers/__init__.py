"""Other libraries' kernels behind one interface, an adapter each. All of them are optional."""
