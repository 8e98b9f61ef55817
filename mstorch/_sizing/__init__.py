"""`mstorch plan`: which sizes to give `parallelize`, from a Hugging Face config alone."""
