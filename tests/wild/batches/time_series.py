"""Real batches: time series."""

import numpy as np

from tests.wild.case import Case, each, rand, real


def _forecasting(target):
    import pandas as pd
    from pytorch_forecasting import TimeSeriesDataSet

    table = pd.DataFrame(
        {"t": list(range(12)) * 2, "g": [0] * 12 + [1] * 12, "a": np.arange(24.0), "b": np.arange(24.0) ** 2}
    )
    dataset = TimeSeriesDataSet(
        table, "t", target, ["g"], max_encoder_length=3, max_prediction_length=2, time_varying_unknown_reals=["a", "b"]
    )
    return Case(each(dataset.__getitem__, dataset._collate_fn))


@real
def forecasting_single():
    return _forecasting("a")


@real
def forecasting_two_targets():
    return _forecasting(["a", "b"])


@real
def gluonts_batchify():
    import pandas as pd
    from gluonts.torch.batchify import batchify

    def series(i):
        return {"past_target": rand(i, 6).numpy(), "item_id": f"s{i}", "start": pd.Period("2020-01") + i}

    return Case(each(series, batchify))
