"""The reference's function, rewritten exactly so that it runs fast."""
