"""Measuring speed. Each contender runs in a process of its own, so that its load time and memory are its own."""
