"""From the last hidden states to tokens: sampling, scores and grammars."""
