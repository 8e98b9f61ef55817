"""Matrix products, and what is built from them."""
