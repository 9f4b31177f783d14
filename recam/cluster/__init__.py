"""This package starts or joins Ray, places workers, and watches them."""
