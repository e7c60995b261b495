"""The AMD DPU: choosing a configuration, writing the files of its build, and putting it on a board."""
