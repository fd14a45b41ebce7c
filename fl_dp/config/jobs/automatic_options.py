"""What `model=auto` and `encoder=auto` come to."""

from fl_dp.config.composing.composer import Composer, Tree


def encoder_keys(assignment: Tree) -> Tree:
    """In a group, `name` holds the option that was chosen, so `encoder.name` is kept as `model`."""
    return {"encoder.model" if key == "encoder.name" else key: v for key, v in assignment.items()}


def automatic_options(tree: Tree, assignment: Tree) -> Tree:
    """The options that take the place of `auto`, given the other settings."""
    dataset, encoder, options = tree["dataset"], tree["encoder"], {}
    if encoder["name"] == "auto":
        if encoder.get("model") or (dataset.get("images") and not dataset.get("text")):
            options["encoder"] = "pretrained"
        elif dataset.get("text"):
            options["encoder"] = "hashed"
    if tree["model"]["name"] == "auto":
        of_mlp = {"model.hidden", "model.activation", "model._target_", "training.loss"}
        untouched = tree["model"].keys() <= {"name", "_target_", "knots", "smoothing"}
        untouched &= not of_mlp & assignment.keys()
        encodes = options or encoder["name"] == "pretrained" or dataset.get("text")
        suited = encodes or dataset["name"] == "table"
        options["model"] = "additive" if untouched and suited else "mlp"
    return options


def without_declared_schema(composer: Composer, tree: Tree) -> None:
    """Arrays are `declared` only since they are used as they are. Encoded ones need a centre."""
    if composer.settings({"dataset": tree["dataset"]["name"]})["dataset"].get("schema"):
        del tree["dataset"]["schema"]
