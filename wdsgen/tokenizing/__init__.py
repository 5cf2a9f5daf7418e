"""Text to ids, exactly as the `tokenizers` library gives them."""
