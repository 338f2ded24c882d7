"""What stands around a model: feature names, labels, scalers and tokenizers."""
