"""This package holds the functions that Python programs call. Ray and torch are imported only when one runs."""
