"""This package is `recam bench`, which times recam against its peers. It also makes the rows and models for that."""
