"""Reading data sets: which images there are, which mask is each one's, and what a mask marks."""
