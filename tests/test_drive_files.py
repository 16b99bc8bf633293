"""Every layout of a drive gives the route that was driven, and a wrong one is refused with its cause."""

import dataclasses
import shutil
from pathlib import Path

import drives
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optomotor
from optomotor.data.drives.camera import Calibration, Camera
from optomotor.data.drives.reading import read_drive
from optomotor.tasks.driving.drives import open_drives
from optomotor.tasks.kind import Task
from optomotor.tasks.recognition import find_kind

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def read(path, **options):
    (drive,) = open_drives(Task(str(path)), options)
    return drive


def turning_error(drive):
    """The root mean square of the error in curvature, as a share of the curvature's own."""
    (stretch,), true = drive.stretches, drives.recording()[2]
    error = stretch.curvatures(stretch.distances) - true[stretch.frames]
    return np.sqrt(np.square(error).mean() / np.square(true).mean())


@pytest.mark.parametrize("layout", ["own", "kitti_odometry", "kitti_raw", "comma2k19", "vista"])
def test_each_layout_gives_the_route_the_camera_and_the_frames(layout):
    path = getattr(drives, layout)()
    drive = read(path, **({"focal_px": 80, "center_y_px": 24} if layout == "comma2k19" else {}))
    assert find_kind(Task(str(path))).name == "driving"
    assert drive.length == pytest.approx(300, abs=1.5)
    assert turning_error(drive) < 0.02
    assert (drive.camera.focal_px, drive.camera.center_x_px) == pytest.approx((80, 80))
    assert drive.camera.horizon_px == pytest.approx(24, abs=0.6)
    (frame,), true = drive.footage.frames([100]), drives.recording()[0][..., 1]
    assert np.abs(true[90:110] - np.asarray(frame, float)[..., 1]).mean((1, 2)).argmin() == 10


@pytest.mark.parametrize(("noise", "allowed"), [(0, 0.25), (1, 0.5)])
def test_a_dashcam_needs_only_a_track_an_offset_and_a_field_of_view(noise, allowed):
    drive = read(drives.dashcam(noise))
    assert turning_error(drive) < allowed
    assert drive.assumed == {"horizon_px": pytest.approx(24, abs=0.6)}
    assert drive.camera.focal_px == pytest.approx(80)


@pytest.mark.parametrize("time", ["{}", "2026-05-01T10:00:{:02}Z", "01.05.2026 23:59:{:02}", "5/1/2026 1:00:{:02} PM"])
def test_a_table_of_places_beside_a_video_is_the_same_as_its_gpx(time):
    expected = read(drives.dashcam()).stretches[0].headings
    Path("card/track.gpx").unlink()
    rows = [f"{time.format(t)},{lat:.8f},{lon:.8f}" for t, lat, lon in zip(*drives.track(), strict=True)]
    Path("card/GX0042.csv").write_text("\n".join(["Time,Lat,Lon", *rows]))
    assert read("card/GX0042.MP4").stretches[0].headings == pytest.approx(expected)


SAVED_AS = {
    "a German spreadsheet": lambda text: "Fahrt 3;;\r\n;;\r\n" + text.upper().replace(",", ";").replace(".", ","),
    "tabs and a mark": lambda text: "\ufeff" + text.replace(",", "\t"),
    "quoted decimal commas": lambda text: (
        '"' + text.strip().replace(",", '","').replace(".", ",").replace("\n", '"\n"') + '"'
    ),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "units": lambda text: text.replace("time,speed,curvature", "Time (s), Speed [m/s], Curvature (1/m)"),
    "newest first": lambda text: "\n".join(text.split("\n")[:1] + text.split("\n")[:0:-1]),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_telemetry_from_a_spreadsheet_gives_the_same_drive(how):
    clean, file = read(drives.own()), Path("drive/telemetry.csv")
    file.write_text(SAVED_AS[how](file.read_text()), "utf-8")
    file.rename("drive/Telemetry.CSV")
    assert (read("drive").stretches[0].headings == clean.stretches[0].headings).all()


def test_other_units_and_another_rate_give_the_same_route():
    (_, times, curvatures, _), fine = drives.recording(), np.arange(0, 25.01, 0.04)
    yaw_rates = np.degrees(drives.SPEED * np.interp(fine, times, curvatures))
    drives.table(
        drives.own() / "telemetry.csv", "time,Speed (km/h),Yaw rate (deg/s)", fine, 3.6 * drives.SPEED, yaw_rates
    )
    assert turning_error(read("drive")) < 0.02


def test_frames_may_be_files_in_natural_order():
    drives.stills(drives.own() / "frames", drives.recording()[0])
    Path("drive/video.mp4").unlink()
    assert turning_error(read("drive")) < 0.02
    assert find_kind(Task("drive")).name == "driving"
    assert find_kind(Task("drive"), ["reconstruction"]).name == "reconstruction"


def test_standing_still_is_left_out_and_a_gap_starts_a_new_stretch():
    frames, _, curvatures, _ = drives.recording()
    shown = np.r_[0:100, [100] * 50, 100 : len(frames)]
    times, moving = 0.1 * np.arange(len(shown)), np.diff(shown, append=999) > 0
    rows = np.c_[times, drives.SPEED * moving, np.where(moving, curvatures[shown], np.nan)]
    drives.table(
        drives.own(frames=frames[shown]) / "telemetry.csv",
        "time,speed,curvature",
        *np.delete(rows, range(200, 230), 0).T,
    )
    first, second = read("drive").stretches
    assert not set(range(102, 149)) & set(first.frames)
    assert first.frames[-1] < 204
    assert second.frames[0] > 226
    assert first.length == pytest.approx(1.2 * (first.frames[-1] - 50), abs=1)


def test_a_folder_of_drives_or_a_list_is_several():
    drives.own("all/a"), drives.own("all/b", seed=1)
    for task in ("all", "all/a,all/b", ["all/a", Path("all/b")]):
        assert [Path(drive.name).name for drive in open_drives(Task(task), {})] == ["a", "b"]


def test_a_stray_folder_of_videos_does_not_make_photographs_a_drive():
    drives.stills("photos/cats", drives.recording()[0][:2])
    drives.film("photos/films/cat.mp4", drives.recording()[0][:2])
    assert find_kind(Task("photos")).name != "driving"
    assert find_kind(Task("photos/films")).name == "driving"


def shortened(file, lines):
    Path(file).write_text("".join(Path(file).read_text().splitlines(True)[:lines]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: (drives.own(frames=0 * drives.recording()[0]) / "camera.toml").unlink(), "no calibration"),
        (lambda: Path("drive/camera.toml").write_text("focal = 80"), "Did you mean 'focal_px'"),
        (lambda: Path("drive/camera.toml").write_text("focal_px = 80\nhorizon_px = 70"), "too little of the road"),
        (lambda: (drives.own(frames=0 * drives.recording()[0]) / "telemetry.csv").unlink(), "could be matched"),
        (lambda: (drives.own(frames=drives.recording()[0][::-1]) / "telemetry.csv").unlink(), "toward the camera"),
        (lambda: shortened("drive/telemetry.csv", 120), "does not cover"),
        (lambda: drives.own(sign=-1), "turn direction"),
        (lambda: drives.own(sign=100), "radius"),
        (lambda: Path("drive/telemetry.csv").write_text("time,speed\n0,1\n"), "curvature or yaw_rate"),
        (lambda: Path("drive/telemetry.csv").write_text("time,speed,curvature\n0,1,x\n"), "line 2"),
        (lambda: Path("drive/telemetry.csv").write_text("time,speed,curvature\n0,5,12,6,0,01\n"), "decimal commas"),
        (lambda: Path("drive/video.mp4").write_bytes(b"no video"), "video.mp4 cannot be read"),
    ],
)
def test_a_drive_that_cannot_be_trusted_is_refused_with_the_cause(spoil, cause):
    drives.own(), spoil()
    with pytest.raises(optomotor.BadInput, match=cause):
        optomotor.train("drive", out="run", steps=1)
    assert not Path("run").exists()


def test_an_algorithm_that_does_not_fit_is_refused_with_those_that_do():
    with pytest.raises(optomotor.BadInput, match="dagger, ppo, reinforce, es, imitation"):
        optomotor.train(drives.own(), "dqn")
    with pytest.raises(optomotor.BadInput, match="learns from a drive"):
        optomotor.train("CartPole-v1", "imitation")


def test_watching_a_drive_shows_even_a_wrong_sign():
    assert optomotor.watch(drives.own(sign=-1)) == Path("drive-path.mp4")
    assert Path("drive-path.mp4").stat().st_size > 10_000
    with pytest.raises(optomotor.BadInput, match="own files"):
        optomotor.watch("drive", out="drive/video.mp4")


@given(st.floats(30, 110), st.floats(-0.1, 0.1), st.floats(20, 80))
def test_the_field_of_view_spans_the_frame_and_the_horizon_is_level_with_the_car(fov, k1, horizon):
    level = Camera.of(Calibration(fov_degrees=fov, distortion=(k1,)), 100, 200)
    assert level.pixels(np.tan(np.radians(fov / 2)), np.array(0.0))[0] == pytest.approx(200)
    tilted = dataclasses.replace(level, horizon_px=horizon, center_y_px=50, distortion=())
    assert tilted.pixels(np.array([0.0, 0.3]), np.zeros(2))[1] == pytest.approx(horizon)


@pytest.mark.skipif(not SHARED.exists(), reason="The real recordings are not here.")
def test_real_recordings_agree_with_their_own_motion():
    coast, kitti = (read(SHARED / name) for name in ("coast-road", "kitti-corner"))
    assert (coast.length, kitti.length) == pytest.approx((2204, 117), abs=1)
    assert np.degrees(kitti.stretches[0].headings[-1]) == pytest.approx(-86, abs=2)
    shutil.copytree(SHARED / "comma2k19-telemetry", "segment", copy_function=shutil.copyfile)
    Path("segment").chmod(0o755)
    drives.film("segment/video.hevc", np.zeros((1200, 48, 64, 3), np.uint8), 20, "libx265", "hevc")
    assert read_drive(Path("segment"), Calibration()).length == pytest.approx(1010, rel=0.05)


@pytest.mark.parametrize(
    ("column", "change", "words"),
    [
        ("curvature", lambda speed, turn: (3.6 * speed, turn), "km/h"),
        ("yaw_rate", lambda speed, turn: (3.6 * speed, speed * turn), "km/h"),
        ("yaw_rate", lambda speed, turn: (speed, np.degrees(speed * turn)), "deg/s"),
    ],
)
def test_telemetry_that_contradicts_the_motion_in_the_video_is_refused(column, change, words):
    _, times, curvatures, _ = drives.recording(metres=900.0)
    drives.table(drives.own(metres=900.0) / "telemetry.csv", f"time,speed,{column}", times, *change(12, curvatures))
    with pytest.raises(optomotor.BadInput, match=words):
        read("drive")


def test_the_offset_between_the_clocks_is_found_unless_a_wrong_one_is_given():
    _, times, curvatures, _ = drives.recording(metres=900.0)
    drives.table(drives.own(metres=900.0) / "telemetry.csv", "time,speed,curvature", times, 12, np.roll(curvatures, 50))
    assert read("drive").assumed["time_offset"] == pytest.approx(5, abs=0.11)
    with pytest.raises(optomotor.BadInput, match=r"shifted in time.*time_offset = (4.9|5)"):
        read("drive", time_offset=0)


def test_a_bare_video_gives_its_turns_and_its_horizon_despite_a_border_and_a_bonnet():
    frames = drives.recording()[0].copy()
    frames[:, 56:] = np.random.default_rng(0).integers(256, size=(2, 40, 1)).repeat(4, 0).repeat(4, 1)
    frames[:, :, :6] = frames[:, :, -6:] = 0
    drives.film("dashcam.mp4", frames)
    drive = read("dashcam.mp4")
    (stretch,) = drive.stretches
    assert np.corrcoef(np.diff(stretch.headings), np.diff(drives.recording()[3][stretch.frames]))[0, 1] > 0.95
    assert drive.camera.horizon_px == pytest.approx(24, abs=1.3)
    assert (drive.camera.left_px, drive.camera.bonnet_px) == pytest.approx((6, 55), abs=2)
    assert any("Nothing gives the scale" in note for note in drive.notes)


def test_speed_gives_the_cameras_height_and_turns_give_its_focal_length():
    (drives.own() / "camera.toml").unlink()
    camera = read("drive").camera
    assert (camera.focal_px, camera.height_m) == pytest.approx((80, 1.4), rel=0.2)


def test_the_motion_is_measured_once(monkeypatch):
    first = read(drives.own())
    monkeypatch.setattr("optomotor.data.drives.odometry_cache.measure_odometry", None)
    assert read(shutil.copytree("drive", "copy")).camera == first.camera


@pytest.mark.parametrize("created", ["2026-05-01T10:00:04Z", "2026-05-01T12:00:04Z"], ids=["UTC", "local time"])
def test_a_clip_finds_its_place_in_a_longer_track_by_its_creation_time(created):
    expected = read(drives.dashcam()).stretches[0].headings
    drives.film("card/GX0042.MP4", drives.recording()[0], creation_time=created)
    Path("card/camera.toml").write_text("fov_degrees = 90\nheight_m = 1.4\n")
    drive = read("card")
    assert drive.assumed["time_offset"] == pytest.approx(4, abs=0.1)
    assert drive.stretches[0].headings == pytest.approx(expected, abs=0.01)


def test_only_the_frames_that_vista_labels_stable_are_used():
    trace, times = drives.vista(), drives.recording()[1]
    rows = (f"{1.6e9 + t:.3f},day,dry,local,{'stable' if t < 9.95 else 'lane_change'},straight," for t in times)
    Path(trace, "video_labels.csv").write_text("\n".join(rows))
    assert [stretch.frames.tolist() for stretch in read(trace).stretches] == [list(range(100))]


@pytest.mark.parametrize(
    ("sizes", "focal", "distortion"),
    [("S_02: 400 100\nS_rect_02: 320 128", 70, ()), ("S_02: 160 64\nS_rect_02: 150 45", 81, (-0.01, 0, 0, 0, 0))],
    ids=["shrunk", "not rectified"],
)
def test_kittis_calibration_is_the_one_for_the_frames_size(sizes, focal, distortion):
    drive = drives.kitti_raw()
    Path("day/calib_cam_to_cam.txt").write_text(
        f"{sizes}\nK_02: 81 0 80 0 81 24 0 0 1\nD_02: -0.01 0 0 0 0\nP_rect_02: 140 0 160 0 0 140 48 0 0 0 1 0"
    )
    camera = read(drive).camera
    assert (camera.focal_px, camera.distortion) == (focal, distortion)


@pytest.mark.parametrize(("encoded_rate", "options"), [(10, {}), (25, {"fps": 10})])
def test_a_bare_stream_has_its_codecs_rate_or_that_of_fps(encoded_rate, options):
    (drives.own() / "video.mp4").unlink()
    drives.film("drive/video.h264", drives.recording()[0], encoded_rate, container="h264")
    assert turning_error(read("drive", **options)) < 0.02


def test_frames_that_an_avi_file_dropped_keep_their_time():
    (drives.own() / "video.mp4").unlink()
    frames, times = drives.recording()[:2]
    kept = np.flatnonzero(np.arange(len(frames)) % 5 != 3)
    drives.film("drive/video.avi", frames[kept], stamps=kept)
    assert read("drive").stretches[0].times == pytest.approx(times[kept])
