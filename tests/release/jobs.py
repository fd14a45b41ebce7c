"""The jobs that release b20e0ed stored: every built-in part, and the released plug-ins."""

TABLE = "dataset=table dataset.path=people.csv dataset.target=hired dataset.protected=sex"
COMMON = "nodes=3 rounds=4 model=logistic"

FINISHED = [
    f"{TABLE} {COMMON} {settings}"
    for settings in (
        "model=mlp model.hidden=[8,4] partition=dirichlet local_metrics=true",
        "model=svm partition=dirichlet_mix device=cpu training.class_weights=[1,3]",
        "mechanism=none training.batch_size=1 training.lr=0.01 engine=lanes",
        "mechanism=clip_only algorithm=fedprox audit=membership partition=column "
        "partition.column=site",
        "engine=opacus privacy.composition=basic",
        "algorithm=fairfed epsilon=50",
        "audit=canary audit.canaries=200 epsilon=100",
        "mechanism=output",
        "mechanism=objective model=svm algorithm=fedprox epsilon=100",
        "mechanism=output_paper epsilon=1e4",
        "mechanism=input epsilon=100",
        "mechanism=input algorithm=fairfed privacy.composition=basic epsilon=100",
        "mechanism=client_level nodes=20 epsilon=30",
        "model=custom model._target_=released_parts.Net model.hidden=[5]",
        "mechanism=rounded algorithm=fairfed epsilon=50",
        "mechanism=rounded audit=canary audit.canaries=200",
        "mechanism=every_hook algorithm=fedprox",
        "algorithm=looking_ahead",
        "algorithm=by_errors mechanism=output",
    )
] + [f"dataset=head partition=growing mechanism=every_hook algorithm=by_errors {COMMON}"]

INTERRUPTED = [
    f"{TABLE} {COMMON} seed=1 algorithm=fairfed audit=canary audit.canaries=200 epsilon=100",
    f"{TABLE} {COMMON} seed=1 device=cpu model=mlp model.hidden=[8]",
    f"dataset=head partition=growing mechanism=every_hook algorithm=by_errors {COMMON} seed=1",
]
