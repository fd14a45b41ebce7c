import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.parsing.overrides import for_hydra, parse
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.sweeps.lists import decide_lists
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError
from fl_dp.tracking import params

COMPOSER = Composer.standalone()


def plan(line):
    return plan_sweep(COMPOSER, parse(map(for_hydra, line.split())))


def values(line, *keys):
    return [
        tuple(params.read(setup.params.get(key, "null")) for key in keys) for setup in plan(line)
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epsilon=0.5,1e3,inf", [0.5, 1000, math.inf]),
        ("epsilon=1,1.0", [1]),
        ("epsilon=amiri2022,5", [1, 10, 100, 5]),
        ("nodes=range(2,10,2)", [2, 4, 6, 8]),
        ("rounds=pustozerova2023", [1, 5]),
        ("seed=null", [None]),
        ("dataset.positive=>50K", [">50K"]),
        ("+dataset.privileged=São", ["São"]),
        ("training.local_epochs=${rounds} rounds=2,3", [2, 3]),
    ],
)
def test_values(line, expected):
    assert [found for (found,) in values(line, line.partition("=")[0].lstrip("+"))] == expected


@pytest.mark.slow
def test_a_setting_that_a_job_ignores_does_not_repeat_it():
    line = "mechanism=none,clip_only,dpsgd epsilon=1,10 privacy.delta=1e-6"
    assert values(line, "epsilon", "privacy.clip_norm", "privacy.delta") == [
        *[(math.inf, None, None), (math.inf, "auto", None)],
        *[(1, "auto", 1e-6), (10, "auto", 1e-6)],
    ]
    setups = plan("partition=iid,dirichlet partition.alpha=0.1,1 seed=3")
    assert [run_name(setup, varied(setups)) for setup in setups] == [
        *("partition=iid", "partition=dirichlet alpha=0.1", "partition=dirichlet alpha=1")
    ]


@pytest.mark.slow
def test_training_defaults_follow_the_dataset_the_model_and_the_mechanism():
    keys = "training.lr", "training.l2", "training.batch_size", "training.local_epochs"
    line = "dataset=loan,location model=logistic mechanism=none,dpsgd,output_paper"
    assert values(line, *keys) == [
        *[(0.01, 1e-6, 1, 200), (0.01, 1e-6, 20, 200), (0.01, 1e-4, 1, 200)],
        *[(0.001, 1e-4, 1, 50), (0.001, 1e-4, 20, 200), (0.001, 1e-4, 1, 50)],
    ]
    keys = "training.lr", "training.average", "privacy.clip_norm"
    assert values("epsilon=1,inf", *keys) == [("auto", 0.25, "auto"), ("auto", 0.25, None)]
    assert values("dataset=loan model=logistic", *keys) == [(0.01, 0, 10)]
    assert values("epsilon=1,inf training.lr=2", "training.lr") == [(2,), (2,)]


@pytest.mark.slow
def test_the_first_preset_is_five_distributions_by_four_budgets_by_ten_seeds():
    found = Counter(values("experiment=amiri2022", "nodes", "partition.alpha", "epsilon", "rounds"))
    distributions = [(1, None), (15, None), (15, 100), (15, 1), (15, 0.1)]
    assert found == {(*d, e, 100): 10 for d in distributions for e in (1, 10, 100, math.inf)}


@pytest.mark.slow
def test_an_override_replaces_an_axis_and_baselines_stay():
    keys = "mechanism", "nodes", "rounds", "privacy.composition", "seed"
    assert Counter(values("experiment=pustozerova2023 dataset=loan nodes=7 seed=7", *keys)) == {
        **{("dpsgd", 7, 1, "basic", 7): 6, ("dpsgd", 7, 5, "basic", 7): 6},
        **{("output_paper", 7, 1, None, 7): 6, ("output_paper", 7, 5, None, 7): 6},
        **{("none", 7, 1, None, 7): 1, ("none", 7, 5, None, 7): 1, ("none", 1, 1, None, 7): 1},
        ("dpsgd", 7, 5, "tight", 7): 6,
    }
    narrow = (
        "experiment=pustozerova2023 dataset=loan nodes=2 seed=0 epsilon=3 mechanism=output_paper"
    )
    assert {found for (found,) in values(narrow, "mechanism")} == {"output_paper", "none"}
    assert len(plan("experiment=amiri2022 partition=iid seed=0")) == 8


@pytest.mark.slow
def test_two_presets_keep_their_own_grids_and_experiments():
    setups = plan("experiment=amiri2022,mitigations seed=0")
    assert Counter(s.tracking.experiment for s in setups) == {"amiri2022": 20, "mitigations": 24}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epsilon=1,0", "epsilon=0: give a positive"),
        ("epsilon=-1", "epsilon=-1"),
        ("epsilon=nan", "epsilon=nan"),
        ("epsilon=amiri", "Did you mean 'amiri2022'"),
        ("nodes=0", "nodes=0"),
        ("nodes=2.5", "nodes=2.5"),
        ("nodes=range(3,3)", "no values"),
        ("epsilom=1", "Did you mean 'epsilon'"),
        ("training.lrr=1", "Did you mean 'training.lr'"),
        ("privacy.epsilon=1", "no such setting"),
        ("mechanism=dpsdg", "Did you mean 'dpsgd'"),
        ("partition.alpha=0.1", "for partition=iid"),
        ("partition=dirichlet partition.alpha=0", "partition.alpha=0"),
        ("privacy.accountant=gdp", "'rdp' or 'prv'"),
        ("privacy.delta=1", "privacy.delta=1"),
        ("training=fast", "is a section"),
        ("nodes.x=1", "no such setting"),
        ("mechanism=output", "model=logistic"),
        ("model=custom", "model._target_"),
        ("model=custom model._target_=no.Such", "cannot be imported"),
        ("dataset=table", "dataset.path"),
        ("dataset.validation_fraction=1", "dataset.validation_fraction=1"),
        ("tune=grid tune.space.epsilon=[1,2]", "cannot be tuned"),
        ("tune=grid tune.space.training.lrr=[1,2]", "Did you mean 'training.lr'"),
        ("tune=grid tune.space.training.lr=[1,-2]", "training.lr=-2"),
        ("tune=grid tune.space.training.lr=[]", "values to try"),
        ("tune=grid mechanism=none training.lr=1", "name the settings to tune"),
        ("tune=grid dataset.validation_fraction=0", "validation rows"),
        ("tune.metric=f1", "for tune=none"),
        ("tune=grid tune.space.dataset.test_fraction=[0.2,0.5]", "cannot be tuned"),
        ("tune=grid training.lr=1,2 tune.space.training.lr=[1,2]", "in one place"),
        ("training.average=2", "training.average=2"),
        ("algorithm=fedavgm algorithm.momentum=1", "algorithm.momentum=1"),
        ("algorithm=fedadam algorithm.tau=0", "algorithm.tau=0"),
        ("sweep", "not a setting"),
        ("rounds=1000000000", "from 1 to 100,000"),
        ("rounds=100000 nodes=100000", "clients times rounds"),
        ("training.local_epochs=10000000000", "from 1 to"),
        ("model.hidden=[65536,65536]", "100 million weights"),
        ("epsilon=range(1,2,0)", "whose step is not 0"),
        ("seed=range(1000000000000)", "at most 200,000 jobs"),
    ],
)
def test_bad_settings_name_their_cause(line, message):
    with pytest.raises(FlDpError, match=message):
        plan(line)


def test_python_settings_give_the_axes_of_the_command_line():
    keywords = {"epsilon": (1, 10), "dataset": {"name": "adult", "protected": ["sex", "race"]}}
    line = ["seed=range(2)", "epsilon=1,10", "dataset=adult", "dataset.protected=[sex,race]"]
    axes = axes_from([{"seed": range(2)}], keywords, sweeps=True)
    assert decide_lists(COMPOSER, axes) == parse(line)


@given(st.none() | st.booleans() | st.integers() | st.floats(min_value=0))
def test_params_read_back_as_they_were(value):
    assert params.read(params.spell(value)) == value


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("# @package _global_\nhydra: {sweeper: {params: {epsilon: [1, 2], seed: '0,1'}}}", 4),
        ("rounds: 3", "@package _global_"),
        ("# @package _global_\nhydra: {sweeper: {baseline: []}}", "Did you mean 'baselines'"),
        ("# @package _global_\nround: 3", "Did you mean 'rounds'"),
        ("# @package _global_\nrounds: [3", "line 2"),
    ],
    ids=["lists", "no package", "misspelt key", "misspelt setting", "broken YAML"],
)
def test_a_users_own_preset(tmp_path, text, outcome):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    arguments = Composer.standalone(tmp_path), {"experiment": ["mine"]}
    if isinstance(outcome, int):
        assert len(plan_sweep(*arguments)) == outcome
    else:
        with pytest.raises(FlDpError, match=outcome):
            plan_sweep(*arguments)


@pytest.mark.slow
def test_baselines_are_added_once_for_each_seed_and_suit_the_mechanism():
    keys = "mechanism", "epsilon", "nodes", "algorithm"
    ways = [(15, "fedavg"), (1, "fedavg"), (15, "local")]
    budgets = [("dpsgd", 1), ("dpsgd", 10), ("none", math.inf)]
    found = Counter(values("epsilon=1,10 seed=0,1 audit=canary baselines=true", *keys))
    trees = "none", math.inf, 1, "fedavg"
    assert found == {(*budget, *way): 2 for budget in budgets for way in ways} | {trees: 4}
    assert values("mechanism=client_level baselines=true", *keys) == [
        ("client_level", 10, 15, "fedavg"),
        *(("none", math.inf, *way) for way in ways),
        trees,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["amiri2022", "amiri2022_ablation", "mitigations"])
def test_a_presets_delta_is_below_one_over_the_census_rows(preset):
    ((delta,),) = set(values(f"experiment={preset} seed=0", "privacy.delta")) - {(None,)}
    assert delta * 198_773 < 1


def test_one_node_is_centralised_even_where_a_column_names_the_clients():
    line = "dataset=heart partition=column nodes=1,10"
    keys = "partition", "nodes", "dataset.client_column"
    assert values(line, *keys) == [("iid", 1, "hospital"), ("column", 10, "hospital")]


@pytest.mark.parametrize(
    ("line", "dropped"),
    [
        ("", "fnlwgt"),
        ("dataset.drop=sex", '["sex","fnlwgt"]'),
        ("dataset.drop=[FNLWGT,sex]", '["FNLWGT","sex"]'),
        ("dataset.drop=sex dataset.features=[age,fnlwgt]", "sex"),
        ("dataset.drop=[]", "[]"),
    ],
)
def test_dropping_a_column_keeps_the_datasets_own_drops(line, dropped):
    assert values(f"dataset=adult {line}", "dataset.drop") == [(dropped,)]


@pytest.mark.parametrize(
    "given",
    [
        {"seed": range(20_000), "epsilon": range(1, 10), "baselines": True},
        {"seed": range(150_000), "methods": [{"epsilon": 1}, {"epsilon": 2}]},
        {"seed": range(50_000), "methods": [{"seed": 0}], "baselines": True},
        {"seed": range(150_000), "baselines": [{"mechanism": "none"}]},
        {"seed": range(150_000), "training": [{"lr": 1}, {"lr": 2}]},
        {"seed": range(20_000), "experiment": "amiri2022", "epsilon": 1},
    ],
)
def test_a_sweep_of_too_many_jobs_in_all_is_refused_before_one_is_built(monkeypatch, given):
    monkeypatch.setattr("fl_dp.config.sweeps.sweep.build", None)
    with pytest.raises(FlDpError, match=r"[\d,]{7} jobs.* the limit is 200,000"):
        plan_sweep(COMPOSER, axes_from([given], {}, sweeps=True))


def test_a_search_of_too_many_trials_is_refused_before_one_is_built(monkeypatch):
    monkeypatch.setattr("fl_dp.config.sweeps.trials._search", None)
    space = (f"tune.space.training.{key}={list(range(1, 401))}" for key in ("lr", "l2"))
    with pytest.raises(FlDpError, match=r"320,000 trials.* the limit is 200,000"):
        plan("tune=grid epsilon=1,2 seed=0,1 " + " ".join(s.replace(" ", "") for s in space))


@pytest.mark.parametrize("clipping", ["adaptive", "automatic"])
@pytest.mark.parametrize("mechanism", ["objective", "output", "output_paper", "input"])
def test_a_way_of_clipping_is_refused_by_a_mechanism_that_would_ignore_it(mechanism, clipping):
    line = f"model=logistic privacy.clipping={clipping}"
    with pytest.raises(FlDpError, match=f"privacy.clipping={clipping}: .*fixed"):
        plan(f"{line} mechanism={mechanism}")
    assert plan(f"{line} mechanism=none") and plan(f"model=logistic mechanism={mechanism}")


def test_reference_models_have_a_limit():
    assert plan("audit=membership audit.shadows=256")
    with pytest.raises(FlDpError, match=r"audit\.shadows=258: .*256"):
        plan("audit=membership audit.shadows=258")
