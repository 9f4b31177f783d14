"""Model code for one device: tokens, batches and forward passes. It needs only torch and Transformers."""
