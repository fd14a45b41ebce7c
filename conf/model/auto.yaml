# mlp, or additive where text or images are encoded.
defaults: [mlp, _self_]
