import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp import FlDpError
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.quantities import read_quantity
from fl_dp.data.sources.adult import Adult
from fl_dp.data.sources.arrays import Arrays
from fl_dp.data.sources.table import Table
from tests.builders import people
from tests.stored import artifact, privacy_of


def official(train, test, **more):
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    return Table(path="train.csv", test_path="test.csv", target="hired", **more)


def test_the_second_files_rows_are_held_out_whatever_the_order_of_its_columns():
    table = people()
    data = official(table[:300], table[300:].iloc[:, ::-1], split_seed=3).load()
    assert data.held_out_cells["age"].astype(int).tolist() == table["age"][300:].tolist()
    assert len(data.train) == 300 and data.held_out_rows.tolist() == list(range(100))
    assert official(table[:299], table[299:]).load().fingerprint != data.fingerprint


def test_arrays_take_a_second_file():
    np.savez("a.npz", inputs=np.zeros((6, 2)), labels=[0, 1] * 3)
    np.savez("b.npz", inputs=np.ones((2, 2)), labels=[1, 0])
    data = Arrays(path="a.npz", test_path="b.npz", target="labels").load()
    assert data.test.features.min() == 1 and data.train.features.max() == 0


def test_adults_own_split(real_data):
    files = (str(next((real_data / "adult").glob(f"adult.{part}*"))) for part in ("data", "test"))
    data = Adult(path=next(files), test_path=next(files), target="income").load()
    assert (len(data.train), len(data.test)) == (32_561, 16_281)


def test_two_files_that_do_not_fit_are_refused():
    table = people()
    with pytest.raises(FlDpError, match="only one file has age"):
        official(table, table.drop(columns="age")).load()
    with pytest.raises(FlDpError, match=r"test_path has no row with a label"):
        official(table, table.assign(hired="")).load()
    with pytest.raises(FlDpError, match="the very rows"):
        official(table, table).load()
    with pytest.raises(FlDpError, match="has the label '1'"):
        official(table, table.assign(hired=1)).load()
    with pytest.raises(FlDpError, match="3 client"):
        official(table, table[:50]).load(Schema(client_column="site", hold_out="clients"))
    with pytest.raises(FlDpError, match="its own split"):
        official(table, table, test_fraction=0.5)
    with pytest.raises(FlDpError, match=r"dataset\.test_path=none\.csv"):
        Table(path="train.csv", test_path="none.csv", target="hired").load()


@pytest.mark.slow
def test_predictions_lead_back_to_their_rows_and_clients_carry_their_names(small):
    table = people().set_axis(range(900, 500, -1))
    table.iloc[3] = None
    table.loc[table.index[5], "hired"] = None
    by_site = "partition=column", "partition.column=site", "dataset.target=hired", "rounds=1"
    # With a forecast, the report would give its results in place of this run's.
    (run_id,) = fl_dp.run(*by_site, "forecast=false", data=table)["run_id"]
    predicted = pd.read_parquet(artifact(run_id, "predictions.parquet"))
    rows, model = table.iloc[predicted["row"]], fl_dp.load_model(run_id)
    assert rows["site"].tolist() == predicted["client"].tolist()
    assert rows["hired"].tolist() == [model.classes[label] for label in predicted["label"]]
    sizes = table.drop(index=rows.index).dropna(subset="hired")["site"].value_counts().to_dict()
    assert {each["name"]: each["rows"] for each in privacy_of(run_id)["clients"]} == sizes
    clients = fl_dp.report(figures="clients").tables["clients"].set_index("client")
    right = (predicted["label"] == predicted["prediction"]).groupby(predicted["client"]).mean()
    assert clients["accuracy"].to_dict() == pytest.approx(right.to_dict())


def test_a_quantity_may_have_other_values_in_the_held_out_file():
    table = people().dropna()
    table[:300].to_csv("train.csv", index=False)
    table[300:].to_csv("test.csv", index=False)
    source = Table(path="train.csv", test_path="test.csv", target="score")
    values = source.load(read_target=read_quantity).test.values
    np.testing.assert_array_equal(values[:, 0], table["score"][300:])
