"""Training data: token shards, text, and the order in which a run reads them. No torch."""
