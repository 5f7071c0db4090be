"""Large values: the places that hold their bytes, and the rows that say what refers to them."""
