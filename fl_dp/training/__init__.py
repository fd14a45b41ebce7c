"""The round loop, with the models, algorithms and engines that it runs."""
