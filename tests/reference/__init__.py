"""The tick in plain NumPy, one module for each kind of stage. Only the constants come from the library."""
