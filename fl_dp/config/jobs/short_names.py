"""Names a sweep's MLflow runs, as in "ε=1 α=0.1 s0", so that their starts tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from fl_dp.config import COMPONENTS
from fl_dp.config.jobs.names import marked, shown_values
from fl_dp.config.jobs.setup import Setup
from fl_dp.tracking.runs import BASELINE_TAG, JOB_TAG, METHOD_TAG, StoredRun

SHOWN = 22  # about how many characters of a name MLflow's list shows

_MOST_FURTHER_KEYS = 3
_SYMBOLS = {"epsilon": "ε=", "partition.alpha": "α=", "nodes": "n=", "rounds": "r=", "seed": "s"}
_FIRST = ("epsilon", "partition", "partition.alpha", "nodes", "rounds", "seed", "method")
_ABBREVIATED = {"clip_norm": "clip", "batch_size": "batch", "split_seed": "split"}

_Words = dict[str, str]  # the parts of a name, by their settings


def short_names(
    jobs: Mapping[str, Setup], keys: Sequence[str], stored: Sequence[StoredRun] = ()
) -> dict[str, str]:
    """Name one experiment's jobs, by their ids. `keys` are the settings that the sweep varies.

    No two names start alike, nor like that of another job's run in `stored`. Where the settings
    cannot achieve that, a name starts with its job's id. A name of the user's is never changed so.
    """
    others = [run for run in stored if run.tags.get(JOB_TAG) not in jobs]
    keys = [*keys, *_keys_against(others, list(jobs.values()), keys)]
    words = {job: _words(setup, keys) for job, setup in jobs.items()}
    names = _joined(jobs, words, last=())
    if len({name[:SHOWN] for name in names.values()}) < len(jobs):
        names = _joined(jobs, words, last=_needless(list(words.values())))
    starts = Counter(name[:SHOWN] for name in (*names.values(), *(run.name for run in others)))
    names = {
        job: name if starts[name[:SHOWN]] == 1 else f"#{job[:6]} {name}"
        for job, name in names.items()
    }
    return names | _users_names(jobs, names)


def _users_names(jobs: Mapping[str, Setup], names: Mapping[str, str]) -> dict[str, str]:
    """Return the names from `tracking.run_name`. Jobs that share one also keep their `names`."""
    wanted = {
        job: str(setup.tracking.run_name)
        for job, setup in jobs.items()
        if setup.tracking.run_name is not None and not setup.role
    }
    if len(set(wanted.values())) == len(wanted):
        return wanted
    before = {job: f"{name} {names[job]}" for job, name in wanted.items()}
    if len({name[:SHOWN] for name in before.values()}) == len(before):
        return before
    return {job: f"{names[job]} {name}" for job, name in wanted.items()}


def _keys_against(
    others: Sequence[StoredRun], setups: Sequence[Setup], keys: Sequence[str]
) -> list[str]:
    """Find the few settings that tell the jobs from the stored runs that match them in `keys`."""
    matching = defaultdict(list)
    for run in others:
        methods, baselines = (run.tags.get(tag, "") for tag in (METHOD_TAG, BASELINE_TAG))
        shown = run.params | {
            "method": " = ".join(methods.splitlines() + baselines.splitlines()) or "null"
        }
        matching[tuple(shown.get(key, "null") for key in keys)].append(run)
    pairs = [
        (setup, run)
        for setup in setups
        for run in matching[tuple(setup.shown.get(key, "null") for key in keys)]
    ]
    typed = (key for setup in setups for key in setup.axes)
    further: list[str] = []
    for key in dict.fromkeys([*typed, *COMPONENTS, *setups[0].params]):
        alike = [(setup, run) for setup, run in pairs if not _tells_apart(key, setup, run)]
        if len(alike) < len(pairs):
            further.append(key)
            pairs = alike
    return further[:_MOST_FURTHER_KEYS]


def _tells_apart(key: str, setup: Setup, run: StoredRun) -> bool:
    text = setup.params.get(key, "null")
    return text != "null" and len(text) < SHOWN and run.params.get(key, text) != text


def _words(setup: Setup, keys: Sequence[str]) -> _Words:
    """Return the parts of a job's name, the short ones first."""
    shown = shown_values(setup, keys)
    if shown.get("partition") == "dirichlet" and "partition.alpha" in shown:
        del shown["partition"]
    if "epsilon" in shown and shown.get("mechanism") in ("dpsgd", "none"):
        del shown["mechanism"]
    order = [*(key for key in _FIRST if key in shown), *(k for k in shown if k not in _FIRST)]
    return {key: _word(key, shown[key]) for key in order}


def _word(key: str, text: str) -> str:
    if key in _SYMBOLS:
        return _SYMBOLS[key] + text.replace("inf", "∞")
    # An option speaks for itself, unless another group has one of that name.
    if key in ("method", *COMPONENTS) and text not in ("none", "parity", "odds"):
        return text
    name = key.rpartition(".")[2]
    return f"{_ABBREVIATED.get(name, name)}={text}"


def _needless(names: Sequence[_Words]) -> list[str]:
    """Find settings without which the names still differ, as they follow from the others."""

    def distinct_without(left_out: Sequence[str]) -> int:
        return len({tuple(w for key, w in words.items() if key not in left_out) for words in names})

    lengths: Counter[str] = Counter()
    for words in names:
        lengths.update({key: len(word) for key, word in words.items()})
    candidates = sorted(lengths.keys() - {"epsilon", "method"}, key=lambda k: (-lengths[k], k))
    distinct = distinct_without(())
    needless: list[str] = []
    for key in candidates:
        if distinct_without([*needless, key]) == distinct:
            needless.append(key)
    return needless


def _joined(
    jobs: Mapping[str, Setup], words: Mapping[str, _Words], last: Sequence[str]
) -> dict[str, str]:
    """Join each job's words into its name, with those of the settings `last` at the end."""
    names = {}
    for job, setup in jobs.items():
        order = sorted(words[job], key=lambda key: key in last)
        names[job] = marked(setup, " ".join(words[job][key] for key in order))
    return names
