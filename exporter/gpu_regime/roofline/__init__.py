"""`gpu-regime roofline`: counts a model from its config, and predicts its steps."""
