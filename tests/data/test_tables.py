import numpy as np
import pandas as pd
import pytest
import torch

import gpcalib as gc
from tests.reference import close

PAIR = ["strain", "angle"]


def statistics(model, x, y, **options):
    data = gc.calibration_program(model, x, y, **options).data
    return torch.cat([data.means, data.design.x.flatten(), data.design.response, data.design.known])


def positional(table):
    return table.reindex(columns=gc.problems.Beam.responses).to_numpy()


AS_PEOPLE_HOLD_THEM = {
    "other order": lambda t: (t, t[PAIR[::-1]]),
    "extra columns": lambda t: (t.assign(note="ok"), t.assign(day=pd.Timestamp("2020"))),
    "text index": lambda t: (t.set_axis(list("abcdefghijk")),) * 2,
    "repeated index": lambda t: (t.set_axis([0] * 11),) * 2,
    "shuffled": lambda t: (t.sample(frac=1, random_state=0),) * 2,
    "integers": lambda t: (t.astype({"force": int}), t),
    "float32": lambda t: (t.astype("float32"),) * 2,
    "nullable": lambda t: (
        t.astype({"force": "Int64"}),
        t.astype("Float64").assign(displacement=pd.NA),
    ),
    "objects": lambda t: (t.astype(object),) * 2,
    "series": lambda t: (t["force"], t),
    "arrays": lambda t: (t["force"].to_numpy(), positional(t)),
    "masked": lambda t: (t["force"].to_numpy(), np.ma.masked_invalid(positional(t))),
    "tensors": lambda t: (torch.tensor(t[["force"]].to_numpy()), torch.tensor(positional(t))),
    "lists": lambda t: (t["force"].tolist(), positional(t).tolist()),
    "mappings": lambda t: (t.to_dict("list"),) * 2,
    "records": lambda t: (t.to_dict("records"),) * 2,
    "empty rows": lambda t: (t.reindex([0, 99, *range(1, 11), 98]),) * 2,
}


@pytest.mark.parametrize("form", AS_PEOPLE_HOLD_THEM)
def test_untidy_tables_read_like_clean_ones(beam, beam_model, form):
    table = beam.measure()[["force", *PAIR]]
    expected = statistics(beam_model, table[["force"]], table[PAIR])
    close(statistics(beam_model, *AS_PEOPLE_HOLD_THEM[form](table)), expected, 1e-6)


def test_forms_of_known_noise(beam, beam_model):
    table = beam.measure()[["force", *PAIR]]
    sds = {"strain": 1e-5, "angle": 1e-3}
    whole = pd.DataFrame(sds, table.index)
    expected = statistics(beam_model, table, table, noise_sd=whole)
    for form in (sds, pd.Series(sds), whole[:1], whole[PAIR[::-1]], positional(whole)):
        assert statistics(beam_model, table, table, noise_sd=form).equal(expected)
    # Bare columns go with y's own columns, whatever their order.
    assert statistics(
        beam_model, table, table[PAIR[::-1]], noise_sd=whole[PAIR[::-1]].to_numpy()
    ).equal(expected)


def test_known_noise_is_never_dropped_silently(beam, beam_model):
    table = beam.measure()[["force", *PAIR]]
    mixed = statistics(beam_model, table, table, noise_sd={"strain": 1e-5, "angle": [1e-3] * 11})
    assert mixed.equal(
        statistics(beam_model, table, table, noise_sd={"strain": 1e-5, "angle": 1e-3})
    )
    named = statistics(
        beam_model, table, table["angle"], noise_sd=pd.Series([1e-3] * 11, name="sd")
    )
    assert named.equal(statistics(beam_model, table, table["angle"], noise_sd=1e-3))
    with pytest.raises(ValueError, match="'angle_sd'; name it 'angle'"):
        statistics(
            beam_model, table, table, noise_sd=pd.DataFrame({"strain": [1], "angle_sd": [1]})
        )


def changed(table, column, value):
    table = table.astype({column: object})
    table.loc[3, column] = value
    return table


MISTAKES = {
    "'strain', row 3 is 'n/a'": lambda t: (t, changed(t, "strain", "n/a")),
    "'strain', row 3 is inf": lambda t: (t, changed(t, "strain", np.inf)),
    "x: column 'force', row 3 is nan": lambda t: (changed(t, "force", np.nan), t),
    "'Strain'; did you mean 'strain'": lambda t: (t, t.rename(columns={"strain": "Strain"})),
    "'force '; did you mean 'force'": lambda t: (t.rename(columns={"force": "force "}), t),
    "x has no column 'force'": lambda t: (t[PAIR], t),
    "x has 10 rows, but y has 11": lambda t: (t[:10], t),
    "y has 2 column": lambda t: (t, t[PAIR].to_numpy()),
    "different orders": lambda t: (t, t[::-1]),
    "far outside the simulated range": lambda t: (t / 1000, t),
    "more than once": lambda t: (t, t[["strain", "strain"]]),
    "no measurements": lambda t: (t, t * np.nan),
    "far beyond anything": lambda t: (t, t.assign(angle=1e3 * t["angle"])),
    "x is None": lambda t: (None, t),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(beam, beam_model, message):
    with pytest.raises(ValueError, match=message):
        gc.calibrate(beam_model, *MISTAKES[message](beam.measure()))


def test_names_stay_text_in_html():
    emulator = gc.as_emulator(
        lambda x, t: t, parameters={"<b>a</b>": (0, 1)}, responses=["<script>"]
    )
    html = gc.select_responses(
        gc.CalibrationModel(emulator), None, size=1, replicates=10
    )._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<b>" not in html
