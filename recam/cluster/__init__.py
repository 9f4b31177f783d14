"""Starting or joining Ray, placing workers, and watching them."""
