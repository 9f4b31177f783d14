"""What Python programs and the commands call. Ray and torch are imported only when a function runs."""
