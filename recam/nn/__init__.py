"""Model code for one device: tokens, batches, forward passes and the training step."""
