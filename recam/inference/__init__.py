"""Chooses and loads a system, and answers questions in this process, without Ray."""
