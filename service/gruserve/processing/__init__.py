"""What is done to inputs before a model, and to outputs after it: feature names, scalers, tokenizers and labels."""
