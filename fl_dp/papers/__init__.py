"""The presets' own report sections, such as two papers' figures and verdicts on their claims."""
