"""This package chooses and loads a system, and answers questions in this process, without Ray."""
