"""Tubs and Udacity logs are read as they are saved, and their driver answers in the car's own units."""

import json
import re
import shutil
from pathlib import Path

import drives
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import optomotor
from benchmarks import fisheye_tub
from optomotor.data.drives.camera import Calibration
from optomotor.data.drives.model_cars import read_tub, read_udacity
from optomotor.data.drives.reading import read_drive
from optomotor.tasks.kind import Task
from optomotor.tasks.recognition import find_kind

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="module")
def tub(tmp_path_factory, shared_compile_cache):
    return fisheye_tub.record_tub(tmp_path_factory.mktemp("tubs") / "car" / "data", 900)


@pytest.fixture(scope="module")
def learnt(tub):
    return optomotor.train(tub.parent, steps=100_000, out=tub.parents[1] / "run", quiet=True)


def small_tub(count=12):
    frames = drives.recording()[0][:count]
    drives.stills("tub/images", frames, "{}_cam_image_array_.jpg")
    return [
        {"_index": n, "_timestamp_ms": 50 * n, "cam/image_array": f"{n}_cam_image_array_.jpg", "user/angle": n / 100}
        for n in range(count)
    ]


def write_catalog(number, records, end=""):
    Path(f"tub/catalog_{number}.catalog").write_text("".join(json.dumps(each) + "\n" for each in records) + end)


def udacity_lines():
    frames, times, curvatures, _ = drives.recording()
    Path("log/IMG").mkdir(parents=True)
    lines = []
    for frame, time, curvature in zip(frames, times, curvatures, strict=True):
        name = f"center_2020_06_08_04_44_{int(time + 1e-6):02}_{round(1000 * time) % 1000:03}.jpg"
        Image.fromarray(frame).save(f"log/IMG/{name}", quality=95)
        images = ",".join(f"C:\\sim\\IMG\\{name.replace('center', side)}" for side in ("center", "left", "right"))
        lines.append(f"{images},{-curvature / 0.1:.5f},0.5,0,{drives.SPEED / 0.44704:.4f}")
    return lines


def test_a_tub_with_steering_alone_teaches_a_car_with_delay_to_drive_new_roads(learnt):
    assert learnt.delay == pytest.approx(fisheye_tub.DELAY, abs=0.05)
    assert learnt.limits["lane_m"] == 0.3
    assert any("Nothing gives the scale" in note for note in learnt.data["notes"])
    interventions_per_km, _ = fisheye_tub.drive_new_roads(learnt.model, roads=32, metres=60)
    assert interventions_per_km < 5


def test_the_documented_donkeycar_part_gives_the_models_controls_and_they_are_the_humans(learnt, tub):
    manual = Path(__file__).parents[1].joinpath("docs/driving.md").read_text()
    names = {}
    exec(re.search(r"```python\n(import onnxruntime.*?)```", manual, re.DOTALL)[1], names)
    file = optomotor.export(learnt, out="driver.onnx")
    part, log = names["OptomotorPilot"](str(file)), read_tub(tub).controls
    frames = [np.asarray(Image.open(tub / f"images/{n}_cam_image_array_.jpg")) for n in range(0, 1400, 20)]
    answers = np.array([part.run(frame) for frame in frames])
    assert answers[3] == pytest.approx(list(learnt.model.controls(frames[3]).values()), abs=2e-3)
    assert np.abs(answers - np.c_[log.steering, log.throttle][:1400:20]).mean() < 0.3 * np.abs(log.steering).mean()
    assert onnxruntime.InferenceSession(file).get_outputs()[0].name == "action"
    assert Path(file).stat().st_size < 1e6


def test_a_damaged_tub_keeps_every_whole_record_and_says_what_it_lost():
    records = small_tub()
    write_catalog(0, records[:6], end='{"_index": 99, "cam/im' + "\0" * 500)
    write_catalog(1, records[6:])
    Path("tub/manifest.json").write_text('[]\n[]\n{}\n{}\n{"paths": ["catalog_0.catalog"], "deleted_indexes": [2, 3]}')
    Path("tub/images/7_cam_image_array_.jpg").write_bytes(b"")
    Path("tub/images/8_cam_image_array_.jpg").write_bytes(b"\0" * 3000)
    Path("tub/images/9_cam_image_array_.jpg").unlink()
    recording = read_tub(Path("tub"))
    assert (100 * recording.controls.steering).round().tolist() == [0, 1, 4, 5, 6, 10, 11]
    assert recording.times == pytest.approx(5 * recording.controls.steering)
    assert [note.split()[-1] for note in recording.notes] == ["2.", "1.", "3."]
    assert find_kind(Task("tub")).name == "driving"


def test_a_new_session_is_a_break_even_if_its_clock_went_back():
    records = small_tub()
    write_catalog(
        0, records[:6] + [{**each, "_session_id": "b", "_timestamp_ms": 50 * n} for n, each in enumerate(records[6:])]
    )
    assert (np.diff(read_tub(Path("tub")).times) > 1).tolist() == [False] * 5 + [True] + [False] * 5


def test_an_old_tub_without_stamps_is_taken_at_twenty_frames_a_second():
    for record in small_tub():
        kept = {key: value for key, value in record.items() if not key.startswith("_")}
        Path(f"tub/record_{record['_index']}.json").write_text(json.dumps(kept, indent=1))
    recording = read_tub(Path("tub"))
    assert recording.times == pytest.approx(np.arange(12) / 20)
    assert recording.guessed_fps == 20


def test_steering_that_is_not_the_cars_is_refused(tub):
    shutil.copytree(tub, "tub")
    records = [json.loads(line) for line in Path("tub/catalog_0.catalog").read_text().splitlines()]
    angles = np.random.default_rng(0).uniform(-1, 1, len(records))
    write_catalog(0, [record | {"user/angle": angle} for record, angle in zip(records, angles, strict=True)])
    with pytest.raises(optomotor.BadInput, match="does not match the turns"):
        read_drive(Path("tub"), Calibration())


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "center,left,right,steering,throttle,brake,speed\r\n" + text.replace(",", ", "),
        lambda text: "\ufeffLap 1\n\n" + re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
        lambda text: "\n".join(reversed(text.replace("C:\\sim\\IMG\\", "/home/me/IMG/").splitlines())),
    ],
    ids=["header", "German spreadsheet", "newest first"],
)
def test_a_udacity_log_is_the_same_however_it_was_saved(save):
    text, file = "\n".join(udacity_lines()), Path("log/driving_log.csv")
    file.write_text(text)
    clean = read_udacity(Path("log"))
    file.write_text(save(text), "utf-8")
    saved = read_udacity(Path("log"))
    assert np.array_equal(saved.controls, clean.controls)
    assert saved.times == pytest.approx(drives.recording()[1], abs=1e-4)


def test_a_udacity_log_takes_its_scale_from_its_speed():
    lines = udacity_lines()
    Path("log/driving_log.csv").write_text("\n".join(lines))
    drive = read_drive(Path("log"), Calibration(focal_px=80))
    assert (drive.length, drive.camera.height_m, drive.controls.gain) == pytest.approx((300, 1.4, -0.1), rel=0.15)


@pytest.mark.skipif(not SHARED.exists(), reason="The real recordings are not here.")
def test_a_real_tubs_turns_follow_its_steering_a_fifth_of_a_second_late():
    controls = read_drive(SHARED / "tub-lanes", Calibration()).controls
    assert controls.correlation > 0.95
    assert controls.delay == pytest.approx(0.225, abs=0.05)
