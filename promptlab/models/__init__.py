"""The one call path: cache, retries and limits, and the senders behind them."""
