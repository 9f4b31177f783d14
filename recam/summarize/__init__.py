"""What a model reads with a question: the context policies, and the summarizer behind them."""
