_target_: null  # a torch.nn.Module; every other model.* setting is passed to it
