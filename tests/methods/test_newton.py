"""`algorithm=newton` against statsmodels, against its own claims of coverage, and as a job."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import fl_dp
from benchmarks.effects import (
    FEATURES,
    REFERENCES,
    coverage,
    fit,
    population,
    question,
    through_a_gate,
)
from fl_dp.accounting.gaussian import multiplier
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.stroke import Stroke
from fl_dp.errors import FlDpError
from fl_dp.methods.newton.algorithm import Newton
from fl_dp.network.trial import make_trial
from fl_dp.network.wire import PUBLIC, Message, Request
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tracking.store import Store
from tests.builders import job, trained
from tests.network import sites

COLUMNS = "arm", "age", "stage"
BOUNDS = {"age": (20, 100)}
TERMS = {
    ("arm", "treated"): "arm[T.treated]",
    ("age", "per unit"): "age",
    ("stage", "late"): "stage[T.late]",
    ("stage", "middle"): "stage[T.middle]",
}
TASKS = {"ill": Classification(), "size": Regression(), "days": Survival()}


def cohort(rows=1500, rows_of_a_person=1):
    draw = np.random.default_rng(7)
    people = rows // rows_of_a_person
    person = np.arange(rows) % people
    arm = draw.choice(["control", "treated"], people)[person]
    age = draw.normal(60, 10, rows).clip(20, 100).round()
    stage = draw.choice(["early", "middle", "late"], rows, p=[0.3, 0.55, 0.15])
    risk = -0.4 * (arm == "treated") + 0.04 * (age - 60) + 0.8 * (stage == "late")
    if rows_of_a_person > 1:
        risk += draw.normal(0, 1.5, people)[person]
    days, followed = draw.exponential(500 * np.exp(-risk)), draw.uniform(200, 400, rows)
    outcomes = {
        "ill": 1 * (risk - 1 > draw.logistic(size=rows)),
        "size": (50 + 5 * risk + draw.normal(0, 6, rows)).round(1),
        "days": np.minimum(days, followed).round(2),
        "died": 1 * (days < followed),
    }
    return pd.DataFrame({"who": person, "arm": arm, "age": age, "stage": stage, **outcomes})


def loaded(frame, target, features=COLUMNS, **schema):
    schema = Schema(event="died" if target == "days" else None, **schema)
    return population(frame, TASKS[target], schema, target=target, features=features, bounds=BOUNDS)


def exact(*arguments, **schema):
    data, task = loaded(*arguments, **schema)
    return fit(data, task, data.train, 0.0)


def stored_effects(run_id):
    with Store.at(None).artifact(run_id, "effects.csv") as file:
        return pd.read_csv(file).set_index(["column", "level"])


def settings(frame, target="ill", **changes):
    frame.to_csv("cohort.csv", index=False)
    table = {"dataset": "table", "dataset.path": "cohort.csv", "dataset.target": target}
    table |= {"dataset.features": ["age", "stage"], "dataset.exposure": "arm"}
    table |= {"dataset.bounds.age": [20, 100]}
    return table | {"algorithm": "newton", "nodes": 4, "device": "cpu"} | changes


def assert_equal_to(effects, reference):
    effects, names = effects.loc[list(TERMS)], list(TERMS.values())
    np.testing.assert_allclose(effects["estimate"], reference.params[names], rtol=1e-4)
    np.testing.assert_allclose(effects["standard_error"], reference.bse[names], rtol=1e-4)


@pytest.mark.parametrize(("target", "model"), [("ill", smf.logit), ("size", smf.ols)])
def test_without_dp_it_is_statsmodels(target, model):
    frame = cohort()
    assert_equal_to(exact(frame, target), model(f"{target} ~ arm + age + stage", frame).fit())


def test_without_dp_hazard_ratios_are_near_coxs():
    frame = cohort()
    cox = smf.phreg("days ~ arm + age + stage", frame, status=frame["died"]).fit()
    places = [cox.model.exog_names.index(name) for name in TERMS.values()]
    effects = exact(frame, "days").loc[list(TERMS)]
    np.testing.assert_allclose(effects["ratio"], np.exp(cox.params[places]), atol=0.02)
    np.testing.assert_allclose(effects["standard_error"], cox.bse[places], rtol=0.02)


def assert_near_cox(frame, time, treatment, published, strata=None):
    """The fit adjusts for the strata, where Cox's model gives each a baseline of its own."""
    by_stratum = frame[strata] if strata else None
    cox = smf.phreg(f"{time} ~ {treatment}", frame, status=frame["status"], strata=by_stratum).fit()
    assert math.exp(cox.params[0]) == pytest.approx(published, abs=2e-3)
    schema, features = Schema(event="status", exposure=treatment), [treatment, strata]
    data, task = population(
        frame, Survival(), schema, target=time, features=tuple(filter(None, features))
    )
    effect = fit(data, task, data.train, 0.0).iloc[0]
    expected = np.exp([cox.params[0], *cox.conf_int()[0]])
    np.testing.assert_allclose(list(effect[["ratio", "ci_low", "ci_high"]]), expected, atol=0.02)


def test_hormone_therapys_hazard_ratio_in_gbsg_is_coxs(real_data):
    assert_near_cox(pd.read_csv(real_data / "effects/gbsg.csv"), "rfstime", "hormon", 0.695)


def test_periodontal_therapys_hazard_ratio_in_opt_is_coxs(real_data):
    trial = pd.read_csv(real_data / "effects/opt.csv.xz")
    ended_early = trial["Preg.ended...37.wk"].str.strip() == "Yes"
    is_elective = trial["Birth.outcome"].str.strip() == "Elective abortion"
    frame = trial[["Group", "Clinic"]].assign(
        days=trial["GA.at.outcome"].clip(upper=259), status=1 * (ended_early & ~is_elective)
    )
    assert_near_cox(frame, "days", "Group", 0.927, strata="Clinic")


def test_events_after_the_last_interval_count():
    frame = cohort()
    data, task = loaded(frame, "days")
    whole = fit(data, task, data.train, 0.0)["standard_error"]
    early = fit(data, replace(task, ends=task.ends[:3]), data.train, 0.0)["standard_error"]
    np.testing.assert_allclose(early, whole, rtol=0.01)


def test_a_reference_level_turns_a_ratio_over():
    usual = exact(cohort(), "ill").loc["stage", "late"]
    turned = exact(cohort(), "ill", reference={"stage": "late"}).loc["stage", "early"]
    assert (usual["reference"], turned["reference"]) == ("early", "late")
    assert turned["ci_low"] == pytest.approx(1 / usual["ci_high"])


def test_a_term_that_is_aliased_or_separates_gets_no_number():
    frame = cohort()
    frame["copy"] = frame["arm"]
    frame.loc[frame["stage"] == "late", "ill"] = 1
    effects = exact(frame, "ill", (*COLUMNS, "copy"))
    assert set(effects.index[effects["ratio"].notna()]) == {
        ("age", "per unit"),
        ("stage", "middle"),
    }
    assert effects.loc[("stage", "late"), "note"].startswith("not estimable")


@pytest.mark.parametrize("target", TASKS)
def test_intervals_cover_where_noise_is_much_of_their_width(target):
    data, task = loaded(cohort(6000), target)
    terms = coverage(data, task, 3000, multiplier(2.2 if target == "days" else 0.8, 1e-5), tries=80)
    assert (terms["numbers"] >= 60).all()
    assert (terms["covered"] >= 0.9 * terms["numbers"]).all()
    assert terms["covered"].sum() >= 0.93 * terms["numbers"].sum()
    assert terms["width"].between(1.2, 3.5).all()


def assert_covered(terms):
    assert (terms["covered"] >= 0.9 * terms["numbers"] - 1).all()
    assert terms["covered"].sum() >= 0.92 * terms["numbers"].sum()


@pytest.mark.parametrize("epsilon", [1, 8])
def test_gbsgs_skewed_number_of_nodes_is_covered_or_gets_no_number(real_data, epsilon):
    data, task = question("gbsg")
    terms = coverage(data, task, 4000, multiplier(epsilon, 1e-5), tries=40)
    assert_covered(terms)
    assert terms.loc["hormon", "numbers"].item() >= 15


def test_a_term_that_rests_on_extreme_rows_says_to_take_a_logarithm_which_helps(real_data):
    def nodes(name):
        data, task = question(name)
        rows = data.train[np.tile(np.arange(len(data.train)), 6)]
        return fit(data, task, rows, multiplier(8, 1e-5)).loc["nodes"].iloc[0]

    assert "Take the logarithm" in nodes("gbsg")["note"]
    assert nodes("gbsg_log")["ci_low"] > 1


def skewed_cohort(rows=8000):
    """Each outcome follows the logarithm of a dose, so a line in the dose is wrong."""
    draw = np.random.default_rng(11)
    dose, arm = draw.lognormal(0, 1, rows), draw.choice(["control", "treated"], rows)
    risk = 0.8 * np.log(dose) - 0.4 * (arm == "treated")
    days, followed = draw.exponential(500 * np.exp(-risk)), draw.uniform(200, 400, rows)
    outcomes = {
        "ill": 1 * (risk > draw.logistic(size=rows)),
        "size": risk + draw.normal(size=rows),
        "days": np.minimum(days, followed).round(2),
        "died": 1 * (days < followed),
    }
    return pd.DataFrame({"arm": arm, "dose": dose, **outcomes})


def loaded_doses(target, highest=None):
    frame, schema = skewed_cohort(), Schema(event="died" if target == "days" else None)
    settings = {"features": ("arm", "dose"), "bounds": {"dose": (0, highest)} if highest else {}}
    return population(frame, TASKS[target], schema, target=target, **settings)


@pytest.mark.parametrize("target", TASKS)
def test_intervals_cover_where_a_line_in_a_skewed_number_is_wrong(target):
    data, task = loaded_doses(target, highest=60)
    terms = coverage(data, task, 6000, multiplier(1.5, 1e-5), tries=25)
    assert_covered(terms)
    assert terms.loc["arm", "numbers"].item() >= 15


def test_intervals_cover_where_an_undeclared_range_cuts_a_tail():
    (data, task), (uncut, _) = loaded_doses("size"), loaded_doses("size", highest=60)
    terms = coverage(data, task, 8000, multiplier(300, 1e-5), tries=15, uncut=uncut)
    assert_covered(terms)
    assert terms.loc["arm", "numbers"].item() == 15


def test_intervals_cover_the_difference_in_the_means_of_a_skewed_outcome():
    frame = cohort(8000)
    frame["size"] = np.exp(frame["size"] / 9)
    data, task = loaded(frame, "size")
    terms = coverage(data, task, 8000, multiplier(1, 1e-5), tries=25)
    assert_covered(terms)
    assert terms["numbers"].any()


def private_risks(frame, epsilon, seeds, **schema):
    """The table's data and task, and for each seed the risk that its model gives each row."""
    features = tuple(frame.columns.drop("ill"))
    data, task = population(frame, TASKS["ill"], Schema(**schema), target="ill", features=features)
    inputs, risks = np.column_stack([data.encoding.transform(frame), np.ones(len(frame))]), []
    for seed in range(seeds):
        weights, _ = through_a_gate(data, task, data.train, multiplier(epsilon, 1e-5), seed)
        healthy, ill = weights.reshape(2, -1)
        risks.append(expit(inputs @ (ill - healthy)))
    return data, task, np.array(risks)


def test_a_level_too_rare_to_count_is_predicted_and_confounds_no_other_term():
    draw = np.random.default_rng(3)
    grave = np.arange(6000) % 100 == 0  # all of whom are treated, though that has no effect
    arm = np.where(grave | (draw.random(6000) < 0.2), "treated", "control")
    frame = pd.DataFrame({"arm": arm, "state": np.where(grave, "grave", "alert")})
    frame["ill"] = 1 * (draw.random(6000) < np.where(grave, 0.9, 0.1))
    data, task, risks = private_risks(frame, 0.6, seeds=20, exposure="arm")
    assert risks[:, grave].mean() == pytest.approx(frame["ill"][grave].mean(), abs=0.15)

    fits = pd.concat(fit(data, task, data.train, multiplier(0.6, 1e-5), seed) for seed in range(20))
    assert fits.loc["state", "note"].str.contains("too few rows").mean() > 0.7
    adjusted = smf.logit("ill ~ arm + state", frame).fit().params["arm[T.treated]"]
    assert fits.loc["arm", "estimate"].mean() == pytest.approx(adjusted, abs=0.1)


def test_a_wide_table_is_shrunk_for_its_noise_and_told_to_name_fewer_columns():
    draw = np.random.default_rng(4)
    frame = pd.DataFrame(draw.choice(list("abc"), (5000, 30))).add_prefix("idle")
    frame["age"] = draw.normal(60, 10, 5000).round()
    true = expit(0.1 * (frame["age"].to_numpy() - 60) - 1)
    frame["ill"] = 1 * (draw.random(5000) < true)
    data, task, risks = private_risks(frame, 1, seeds=3)
    unshrunk = smf.logit(f"ill ~ {' + '.join(frame.columns[:-1])}", frame).fit().predict()
    assert abs(risks - true).mean() < abs(unshrunk - true).mean()
    notes = fit(data, task, data.train, multiplier(1, 1e-5))["note"]
    assert notes.str.contains("Name fewer columns").all()


def test_the_steps_settle_where_an_outcome_is_rare_and_a_few_rows_are_at_high_risk():
    draw = np.random.default_rng(5)
    is_frail = draw.random(8000) < 0.08
    signs = draw.random((8000, 40)) < np.where(is_frail, 0.6, 0.05)[:, None]
    frame = pd.DataFrame(np.where(signs, "yes", "no")).add_prefix("sign")
    true = expit(0.25 * signs.sum(axis=1) - 6)
    frame["ill"] = 1 * (draw.random(8000) < true)
    _, _, risks = private_risks(frame, 2, seeds=3)
    assert abs(risks - true)[:, is_frail].mean() < 0.1


def test_a_budget_that_is_too_small_gives_no_number():
    data, task = loaded(cohort(300), "ill")
    effects = fit(data, task, data.train, multiplier(0.1, 1e-5))
    assert effects["ratio"].isna().all()
    assert effects["note"].str.contains("at this budget").all()


def test_with_people_the_errors_are_a_sandwich(small):
    frame = cohort(7500, rows_of_a_person=5)
    everyone = {"dataset.person": "who", "dataset.folds": 2, "epsilon": math.inf}
    run = fl_dp.run(settings(frame, **everyone))
    by_person = {"groups": frame["who"], "use_correction": False}
    model = smf.logit("ill ~ arm + age + stage", frame)
    effects = stored_effects(run["run_id"].iloc[0])
    assert_equal_to(effects, model.fit(cov_type="cluster", cov_kwds=by_person))
    private = stored_effects(
        fl_dp.run(settings(frame, **everyone | {"epsilon": 50}))["run_id"].iloc[0]
    )
    errors = (table.loc[("arm", "treated"), "standard_error"] for table in (private, effects))
    assert 0.95 < np.divide(*errors) < 1.25


@pytest.mark.parametrize("target", TASKS)
def test_the_stored_model_predicts_as_the_fit_does(target):
    frame = cohort()
    data, task = loaded(frame, target)
    run = trained(data, job(math.inf, l2=0, rounds=1, algorithm=Newton("size"), task=task))
    assert not run.failure
    scores = task.link(run.architecture.scores(run.state.weights, data.train.features))
    predicted = np.sort(task.columns(scores)["score"])
    if target == "days":  # whose true hazard is constant
        risk = (
            -0.4 * (frame.arm == "treated")
            + 0.04 * (frame.age - 60)
            + 0.8 * (frame.stage == "late")
        )
        true = np.sort(1 - np.exp(-task.horizons[-1] * np.exp(risk) / 500))
        assert abs(predicted - true).mean() < 0.03
    else:
        model = smf.logit if target == "ill" else smf.ols
        expected = model(f"{target} ~ arm + age + stage", frame).fit().predict()
        np.testing.assert_allclose(predicted, np.sort(expected), rtol=1e-3)


def test_a_sweep_is_reported_and_exported(small, unrendered):
    declared = {"dataset.categories.arm": ["control", "treated"], "trust": "secure_sum"}
    chosen = settings(cohort(5000), **declared)
    runs = fl_dp.sweep(chosen, epsilon=[0.3, 3, 8, math.inf], n_jobs=1)
    private = runs[runs["epsilon"] < math.inf]
    np.testing.assert_allclose(private["privacy/epsilon"], private["epsilon"], rtol=1e-6)
    assert (private["communication/exchanges"] <= 30).all()
    fl_dp.report()
    page = re.sub(r"<[^>]+>", "", Path("reports/fl_dp/index.html").read_text())
    assert "within a quarter of that width is 3," in page
    assert list(Path("reports").rglob("effects_forest.*"))

    fl_dp.export(private["run_id"].iloc[-1], out="model")
    exported = pd.read_csv("model/effects.csv")
    assert list(exported)[:5] == ["column", "level", "reference", "estimate", "standard_error"]
    assert list(exported)[5:8] == ["ratio", "ci_low", "ci_high"]
    assert exported["column"][0] == "arm"
    assert "are in effects.csv" in Path("model/coefficients.csv").read_text()
    statement = Path("model/privacy.md").read_text()
    assert "| Training | The model's weights, and the effects with their intervals" in statement
    assert "by `newton`" in statement
    assert "dpsgd" not in statement
    fl_dp.export(None, "other", chosen, algorithm="fedavg", model="logistic", rounds=2, epsilon=10)
    assert "are no effects" in Path("other/coefficients.csv").read_text()
    assert not Path("other/effects.csv").exists()
    assert "by `dpsgd` in 2 rounds," in Path("other/privacy.md").read_text()


def test_effects_are_exported_under_any_name_of_the_algorithm(small):
    Path("conf/algorithm").mkdir(parents=True)
    Path("conf/algorithm/mine.yaml").write_text("defaults: [newton]")
    chosen = settings(cohort(), algorithm="mine", epsilon=8, model="logistic")
    chosen["dataset.categories.arm"] = ["control", "treated"]
    fl_dp.export(None, "model", chosen, config_dir="conf")
    assert Path("model/effects.csv").exists()
    assert "by `mine`, from Gaussian sums" in Path("model/privacy.md").read_text()


@pytest.mark.parametrize(
    ("knots", "finding"),
    [({}, "Not every private fit has this term"), ({"age": [40, 60, 80]}, "The least ε at which")],
)
def test_curves_are_compared_only_at_knots_that_all_fits_have(small, unrendered, knots, finding):
    curve = {"model": "additive", "trust": "secure_sum", "dataset.knots": knots or None}
    curve |= {"dataset.exposure": "age", "dataset.features": ["arm"]}
    fl_dp.sweep(settings(cohort(4000), **curve), epsilon=[0.3, 20, math.inf], n_jobs=1)
    fl_dp.report()
    page = Path("reports/fl_dp/index.html").read_text()
    assert finding in page
    assert "At no ε that was run" not in page


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"model": "mlp"}, "model=logistic or additive"),
        ({"mechanism": "output"}, "mechanism=dpsgd or none"),
        ({"mechanism": "clip_only"}, "mechanism=dpsgd or none"),
        ({"mechanism": "client_level"}, "mechanism=dpsgd or none"),
        ({"training.l2": 0.1}, "training.l2=0"),
        ({"dataset.target": "stage", "dataset.features": ["age"]}, "two classes"),
        ({"dataset.person": "who", "privacy.unit": "row"}, "a person's rows being alike"),
        (
            {"dataset.target": "days", "dataset.event": "died", "dataset.entry": "size"},
            "late entry",
        ),
    ],
)
def test_what_it_would_ignore_is_refused(small, changes, error):
    with pytest.raises(FlDpError, match=error):
        fl_dp.run(settings(cohort(300), **changes))


@pytest.mark.parametrize("trust", ["local", "secure_sum"])
def test_real_sites_give_effects_and_take_no_step_without_noise(small, trust):
    sites.trial(rows=1500)
    link = sites.Direct(seed=0)
    study = {"algorithm": "newton", "dataset.exposure": "sex", "trust": trust, "epsilon": 4}
    effects = stored_effects(sites.run(link, study).id)
    error = effects.loc[("sex", "M"), "standard_error"]
    assert abs(effects.loc[("sex", "M"), "estimate"] - 1) < 5 * error < 1.5
    assert link.spent() == pytest.approx([4] * 3, rel=1e-3)


def test_a_site_refuses_local_steps_which_would_have_no_noise(small):
    sites.trial()
    link, coordinator = sites.Direct(), sites.coordinator({"algorithm": "newton"})
    study = coordinator.agree(link)
    weights = {"weights": np.zeros(study.plan.weights, np.float32)}
    request = Message(Request(query="gradients", round=1).model_dump(), weights).packed()
    assert "no query 'gradients'" in Message.of(link.sites["a"].answer(request)).head["refusal"]


def test_a_site_answers_public_arrays_of_zeros_with_noise(small):
    sites.trial()
    link, coordinator = sites.Direct(), sites.coordinator({"algorithm": "newton"})
    plan = coordinator.agree(link).plan
    for query, arrays in plan.queries(0):
        zeros = {PUBLIC + name: 0 * array for name, array in arrays.items()}
        zeros["weights"] = np.zeros(plan.weights, np.float32)
        request = Message(Request(query=query.key, round=1, share=0.1).model_dump(), zeros)
        values = Message.of(link.sites["a"].answer(request.packed())).arrays["values"]
        assert np.isfinite(values).all()
        assert values.all()


ASPIRIN, AGE = ("RXASP", "Y"), ("AGE", "per unit")
PUBLISHED = {ASPIRIN: (-0.0662, 0.0388), AGE: (0.0634, 0.0021)}  # of statsmodels, on all the rows
STROKE = {
    "dataset.features": list(FEATURES),
    "dataset.exposure": "RXASP",
    "dataset.reference": REFERENCES,
    "algorithm": "newton",
    "model": "logistic",
    "trust": "secure_sum",
    "epsilon": 1,
}


@pytest.mark.slow
def test_aspirins_adjusted_odds_ratio_in_the_stroke_trial(small, real_data):
    path = str(Path(real_data, "stroke"))
    simulated = STROKE | {"dataset": "stroke", "dataset.path": path, "dataset.folds": 2}
    simulated |= {"dataset.bounds": {"AGE": [16, 99], "RSBP": [70, 295]}, "device": "cpu"}
    without, private = (
        stored_effects(fl_dp.run(simulated | {"epsilon": epsilon})["run_id"].iloc[0])
        for epsilon in (math.inf, 1)
    )

    frame = Stroke(path=path, target="DEAD6M").read()
    names = ["uk", "ital", "swit", "pola", "other"]
    country = frame["COUNTRY"].str.lower()
    for name, rows in frame.groupby(country.where(country.isin(names), "other")):
        rows[[*FEATURES, "DEAD6M"]].to_csv(f"{name}.csv", index=False)
    limits = {"epsilon": 1.0, "delta": 1e-5, "trust": ["secure_sum"]}
    limits["columns"] = [*FEATURES, "DEAD6M"]
    files = {name: Path(f"{name}.csv") for name in names}
    make_trial(Path("trial"), files, "127.0.0.1:1", limits, {"unit": "row"}, new_ledgers=True)
    levels = {name: sorted(frame[name].unique()) for name in ("RXASP", "SEX", "RCONSC", "STYPE")}
    study = STROKE | {"dataset.target": "DEAD6M", "dataset.test_fraction": 0.05}
    study["dataset.categories"] = levels | {"DEAD6M": [0, 1]}
    study["dataset.bounds"] = simulated["dataset.bounds"]
    on_sites = stored_effects(sites.run(sites.Direct(names, seed=0), study).id)

    for term, (coefficient, error) in PUBLISHED.items():
        assert without.loc[term, "estimate"] == pytest.approx(coefficient, abs=6e-5)
        assert without.loc[term, "standard_error"] == pytest.approx(error, abs=6e-5)
        assert private.loc[term, "ci_low"] < math.exp(coefficient) < private.loc[term, "ci_high"]
    assert private.loc[ASPIRIN, "standard_error"] < 1.25 * PUBLISHED[ASPIRIN][1]
    aspirin = on_sites.loc[ASPIRIN]
    assert aspirin["ci_low"] < math.exp(PUBLISHED[ASPIRIN][0]) < aspirin["ci_high"]
    assert aspirin["standard_error"] < 1.5 * PUBLISHED[ASPIRIN][1]
