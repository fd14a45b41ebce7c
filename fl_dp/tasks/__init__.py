"""What a target means: how it is read, learnt, predicted and scored."""
