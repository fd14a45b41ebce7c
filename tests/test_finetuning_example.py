"""The example of fine-tuning, on a few invented reviews and the real all-MiniLM-L6-v2."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from tests.data.test_encoders import scored

STUDY = Path(__file__).parent.parent / "examples" / "finetuning" / "reviews.yaml"
BASE = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_adapters_train_on_raw_text_and_a_run_stores_under_a_megabyte(small, monkeypatch):
    pytest.importorskip("peft")
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(BASE)
    except OSError:
        pytest.skip(f"{BASE} cannot be downloaded")
    monkeypatch.setattr(sys, "path", list(sys.path))  # to which a study adds its folder
    liked = np.arange(64) % 2
    texts = [f"{('I hate', 'I love')[n % 2]} these {n} dresses" for n in range(64)]
    table = pd.DataFrame({"Review Text": texts, "Recommended IND": liked})
    table.to_csv("reviews.csv", index=False)
    tiny = {"dataset.path": "reviews.csv", "encoder.length": 8, "training.local_steps": 2}
    tiny |= {"epsilon": 1000, "report": False, "forecast": False, "device": "cpu"}
    run = fl_dp.sweep(str(STUDY), "method=Adapters", tiny, n_jobs=1).iloc[0]
    assert run["engine"] == "tensor" and run["roc_auc"] > 0.9

    stored = [file for file in Path().rglob(f"{run['run_id']}/**/*") if file.is_file()]
    assert 4 * 37_000 < sum(file.stat().st_size for file in stored) < 2**20
    model = fl_dp.load_model(run)
    adapters = [p for name, p in model.module().named_parameters() if "lora_B" in name]
    assert len(adapters) == 12 and all(adapter.any() for adapter in adapters)  # they start at 0
    by_script = scored(fl_dp.export(run, "out", force=True), "reviews.csv")
    np.testing.assert_allclose(by_script, model.predict_proba(table)[:, 1], atol=1e-4)
