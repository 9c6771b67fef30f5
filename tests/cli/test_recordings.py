"""Sensor recordings in CSV and NumPy files, cut into windows."""

import json
from pathlib import Path

import numpy as np
import pytest

import cugemm
from cugemm.tasks import tables
from cugemm.tasks.samples import open_samples
from tests.graph.oracle import parsed, refusal, saved
from tests.small_models import COLOURS, channel_classifier, windows

LABELS = [0, 2, 2, 1]
WINDOWS = (windows(LABELS).astype(np.float64) * 8).round() / 8  # exact in text
STEPS = np.concatenate(WINDOWS.transpose(0, 2, 1))


def table(header="ax,ay,az", row="{},{},{}", end="\n", decimal=".", steps=STEPS):
    cells = ([str(value).replace(".", decimal) for value in step] for step in steps)
    names = np.take(COLOURS, LABELS).repeat(20)
    rows = [row.format(*each, at=at, label=names[at]) for at, each in enumerate(cells)]
    return end.join([*filter(None, [header]), *rows, ""])


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(channels_last=False, **options):
        shape = (20, 3) if channels_last else (3, 20)
        path = channel_classifier("sensor.onnx", shape, channels_last=channels_last)
        return cugemm.load(path, "cpu-fp32", **options)

    return load


def probabilities(results):
    return [result.probabilities.tolist() for result in results]


SAVED = {
    "clean": table().encode(),
    "bare": table(None).encode(),
    "excel": table(end="\r\n").encode("utf-8-sig"),
    "excel on an old mac": table(end="\r").encode(),
    "german excel": table("x (m/s²);y;z", "{};{};{}", "\r\n", ",").encode("cp1252"),
    "german, bare": table(None, "{};{};{}", decimal=",").encode(),
    "unicode text": table("x\ty\tz", "{}\t{}\t{}", "\r\n", ",").encode("utf-16"),
    "sheets": table(row='"{}","{}","{}"', decimal=",").encode(),
    "stated": table("sep=;\na;b;c", "{};{};{}").encode(),
    "emptied cells": (table("ax,ay,az,,", "{},{},{},,") + ",,,,\n\n").encode(),
    "emptied cells, bare": table(None, "{},{},{},,").encode(),
    "doubled line ends": table(end="\r\r\n").encode(),
    "savetxt": table("# ax ay az", " {}  {} {} ").encode(),
    "spaced": table("# logged at 50 Hz\nax, ay, az", "{}, {}, {}").replace("-", "\u2212").encode(),
    "pandas": table(",x,y,z,label", "{at},{},{},{},{label}").encode(),
    "pandas, untitled": table(",0,1,2", "{at},{},{},{}").encode(),
    "pandas, no index": table("0,1,2").encode(),
    "clock": table('"Time (s)",x,y,z,subject', "12:00:{at},{},{},{},ann").encode(),
    "logger": table("Walk in the park\nRate,50\n\nt,x,y,z\ns,g,g,g", "{at},{},{},{}").encode(),
    "logger, quoted": table("Walk\nx,y,z\ng,g,g", '"{}",{},{}').encode(),
    "r": table('"","x","y","z","label"', '"{at}",{},{},{},"{label}"').encode(),
    "joined": b"".join(table(steps=part).encode("utf-8-sig") for part in np.split(STEPS, 2)),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_equals_its_windows(load, way):
    Path("walk.CSV").write_bytes(SAVED[way])
    session = load()
    assert probabilities(session.predict("walk.CSV")) == probabilities(session.predict(WINDOWS))


@pytest.mark.parametrize("order", ["C", "F"])
def test_batches_of_any_size_hold_each_window_once(load, order):
    for name, part in (("a", WINDOWS[:3]), ("b", WINDOWS[3:])):
        np.save(name, np.asarray(part, order=order))
    Path("c.csv").write_text(table())
    model = load().model
    for source, expected in (("a.npy", WINDOWS[:3]), (".", np.concatenate([WINDOWS] * 2))):
        with open_samples(source, model) as samples:
            for most in (1, 2, 3, 100):
                batches = [batch["x"] for batch in samples.batches(most)]
                assert max(map(len, batches)) <= most
                np.testing.assert_array_equal(np.concatenate(batches), expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("recording", [STEPS, STEPS.T])
def test_arrays_are_cut_every_hop_and_the_rest_is_left(load, channels_last, recording):
    session = load(channels_last, hop=25)
    cut = np.stack([STEPS[start : start + 20] for start in (0, 25, 50)])
    expected = probabilities(session.predict(cut if channels_last else cut.mT))
    np.save("walk.npy", recording)
    np.savez("walk.npz", signal=recording, rate=50)
    for source in (recording, "walk.npy", "walk.npz"):
        assert probabilities(session.predict(source)) == expected


def test_a_regular_table_is_not_read_cell_by_cell(tmp_path, monkeypatch):
    monkeypatch.delattr(tables, "_read_cells")
    path = tmp_path / "walk.csv"
    path.write_text(table("label,z,time,x,y,subject", '"{label}",{2},12:{at},{0},{1}, ann'))
    recording = tables.read_table(path, 3, ["x", "y", "z"])
    np.testing.assert_array_equal(recording.values, STEPS)
    assert recording.labels.tolist() == np.take(COLOURS, LABELS).repeat(20).tolist()
    assert set(recording.groups) == {"ann"}


def test_columns_are_chosen_once_and_travel_in_the_quantized_file(load):
    expected = load().predict(WINDOWS)
    Path("walk.csv").write_text(table("battery,AZ,ax,ay", "3.7,{2},{0},{1}"))
    for columns in ("ax, ay, az", [3, 4, 2]):
        assert probabilities(load(columns=columns).predict("walk.csv")) == probabilities(expected)
    options = {"columns": "ax,ay,az", "hop": 10, "method": "minmax", "progress": False}
    cugemm.quantize_onnx("sensor.onnx", "walk.csv", **options).save("int8.onnx")
    found = cugemm.load("int8.onnx", "reference").predict("walk.csv")
    assert [each.class_id for each in found[::2]] == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("a,b,c,d", "1,{},{},{}"), "3 channels, but there are 4 columns of values (a, b,"),
        ("\n".join(",".join(map(str, channel)) for channel in STEPS.T), "80 columns"),
        (table() + "1,NaN,1", "line 82, column ay: 'NaN' is empty, NaN"),
        (table() + "1,,1", "line 82, column ay: '' is empty"),
        (table() + "1,1", "line 82, column az: '' is empty"),
        (table() + "#N/A,1,1", "line 82, column ax: '#N/A' is not a number"),
        ("0.5,#N/A,1\n" + table(None), "line 1, column 2: '#N/A' is not a number"),
        (table("a,b,c\nNA,NA,NA"), "line 2, column a: 'NA' is not a number"),
        (table() + "1,1,1,5", "line 82: 4 cells"),
        (table() + '"1,250",1,1', "thousands"),
        ('a,b,c\n"1,250",999,1', "thousands"),
        (table(steps=STEPS[:19]), "needs 20 time steps"),
        ("ax,ay,az\n", "needs 20 time steps"),
        ("\n", "no rows"),
        ("PK\x03\x04\0", "not a text file"),
    ],
    ids=range(15),
)
def test_a_wrong_table_is_explained(load, text, message):
    Path("walk.csv").write_text(text)
    assert message in refusal(load().predict, "walk.csv")


def test_wrong_recordings_are_explained(load):
    session, broken = load(), STEPS.copy()
    broken[33, 1] = np.nan
    assert "step 33, channel 1 is NaN" in refusal(session.predict, broken)
    for shape in ((80, 4), (80, 20), (80, 60)):
        assert "[samples, 3, 20]" in refusal(session.predict, np.zeros(shape))
    assert "2 columns" in refusal(load, columns="a,b")
    assert "hop" in refusal(load, hop=0)


def test_a_vector_of_features_is_a_row_and_is_never_cut(tmp_path):
    proto = parsed("y = Softmax(x)", "(float[n, 3] x) => (float[n, 3] y)")
    session = cugemm.load(saved(proto, tmp_path), "cpu-fp32")
    (tmp_path / "rows.csv").write_text(table())
    assert probabilities(session.predict(tmp_path / "rows.csv")) == probabilities(
        session.predict(STEPS)
    )
    assert "[samples, 3]" in refusal(session.predict, np.zeros(7))


def test_labelled_recordings_are_cut_within_each_label(load, command):
    load()
    # The first run is one step short, so it gives no window and shifts none.
    header, _, *rows = table("x,y,z,Activity", "{},{},{},{label}").splitlines()
    Path("tables").mkdir()
    Path("tables/test.csv").write_text("\n".join([header, *rows, *["1,1,1,"] * 30]))
    np.savez("steps.npz", x=STEPS[1:], y=np.repeat(LABELS, 20)[1:])
    for name in ("blue", "green"):
        Path("folders", name).mkdir(parents=True)
    Path("folders/blue/1.csv").write_text(table(steps=STEPS[20:60]))
    np.save("folders/green/1.npy", WINDOWS[3])
    options = ("--kernel", "cpu-fp32", "--names", ",".join(COLOURS), "--json")
    for data in ("tables", "steps.npz", "folders"):
        ended = command("eval", "sensor.onnx", "--data", data, *options)
        assert json.loads(ended.out)["confusion"] == [[0, 0, 0], [0, 1, 0], [0, 0, 2]], ended
    ended = command("eval", "sensor.onnx", "--data", "folders/blue/1.csv", *options)
    assert ended.is_one_error("no labels")


def test_run_says_where_each_window_starts(load, command):
    load()
    Path("walk.csv").write_text(table())
    ended = command("run", "walk.csv", "-m", "sensor.onnx", "--hop", 30, "--json")
    assert [json.loads(line)["start"] for line in ended.out.splitlines()] == [0, 30, 60]
