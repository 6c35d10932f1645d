"""Between text and tokens: tokenizers, chat templates, and streaming with stop strings."""
