"""Installing a saved model as SQL functions (UDFs). `base` has the interface, with one module per engine."""
