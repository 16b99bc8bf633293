"""The simulator is true to the road, shows only what was recorded, and teaches steering."""

import dataclasses
import json
import math
import shutil
from pathlib import Path

import drives
import jax
import numpy as np
import pytest
from conftest import same_weights, shell, stopping_at
from hypothesis import given
from hypothesis import strategies as st

import optomotor
from optomotor.data.drives.drive import Thumbnails
from optomotor.data.drives.route import Segment
from optomotor.tasks.driving.drives import open_drives
from optomotor.tasks.driving.results import score_driver
from optomotor.tasks.driving.settings import DrivingSettings
from optomotor.tasks.driving.simulator import passes, road
from optomotor.tasks.driving.simulator.lane import LaneKeeping, Steering
from optomotor.tasks.driving.simulator.path import Car, ReferencePath
from optomotor.tasks.driving.simulator.vehicle import Vehicle
from optomotor.tasks.driving.simulator.window import Window
from optomotor.tasks.driving.splits import share_seen_before, split_drives
from optomotor.tasks.driving.tracks import Track
from optomotor.tasks.kind import Task

NUDGES = [(0, 0), (0, 2), (0, -2), (2, 0), (-2, 0)]


def drive_on(task, algo=None, **arguments):
    return optomotor.train(task, algo, **{"quiet": True, "video": False, **arguments})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return drives.own(tmp_path_factory.mktemp("drives") / "drive", metres=900.0)


@pytest.fixture(scope="module")
def learnt(folder, shared_compile_cache):
    return drive_on(folder, steps=70_000, out=folder.parent / "run", video=True)


@given(st.floats(-0.05, 0.05), st.floats(-0.1, 0.1), st.floats(-1, 1), st.floats(-0.4, 0.4))
def test_the_car_moves_on_its_own_circle_whatever_the_humans(human, curvature, left, turned):
    along = np.arange(0, 30.0)
    course = jax.device_put(ReferencePath.of([Segment(along, along, along, human * along, 12 + 0 * along)]))
    car = course.moved(Car(5.0, left, turned), curvature)

    def on_the_ground(along, left):
        return along * np.sinc(human * along / 2 / np.pi) * np.exp(0.5j * human * along) + 1j * left * np.exp(
            1j * human * along
        )

    chord = 1.2 * np.sinc(curvature * 0.6 / np.pi) * np.exp(1j * (5 * human + turned + 0.6 * curvature))
    assert abs(on_the_ground(float(car.along), float(car.left)) - on_the_ground(5, left) - chord) < 0.005
    assert float(car.turned + human * car.along) == pytest.approx(turned + 5 * human + 1.2 * curvature, abs=1e-4)


def test_synthesised_markings_lie_within_a_pixel_of_the_exact_ones_over_all_poses():
    from benchmarks.synthesis import marking_errors

    errors = marking_errors(poses=150, metres=150)
    assert len(errors) > 1000
    assert np.mean(errors <= 1) > 0.98
    assert np.mean(errors == 0) > 0.9


def test_no_view_has_a_pixel_that_was_not_recorded(folder):
    """All that the lens and the bonnet hide is black, and the rest is white. So any black in a view is a leak."""
    (drive,) = open_drives(Task(folder), {"distortion": [-0.2], "bonnet_px": 44, "center_x_px": 70})
    window = Window.fit_to([drive.camera], 1.2, 24, 32)
    lane = Track.recorded(window, [drive.cut([(0, 90)])], Steering(0.2, 0.2), Vehicle()).lane
    recorded = np.broadcast_to(np.asarray(lane.scene.recorded) * np.uint16(200), lane.scene.frames.shape)
    scene = dataclasses.replace(lane.scene, frames=jax.device_put(recorded))
    lane = LaneKeeping(scene, lane.course, lane.limits._replace(left=2.5, turned=0.6), lane.steering)

    @jax.jit
    @jax.vmap
    def darkest(key):
        first = lane.reset(key)
        second, _, lost = lane.step(first, jax.random.uniform(key, (1,), minval=-1), key)
        return [scene.seen(lane.course, each.car, each.look.pitch)[0].min() for each in (first, second)], lost

    (first, second), lost = jax.device_get(darkest(jax.random.split(jax.random.key(0), 3000)))
    assert first.min() == second[~lost].min() == 200
    assert second[lost].min() == 0


def test_dagger_learns_to_steer_unseen_blocks_smoothly_and_the_result_says_how(learnt):
    assert learnt.metric == "interventions_per_km"
    assert learnt.score < 0.05 * learnt.straight
    assert (learnt.blocks, learnt.delay) == (2, 0.15)
    assert learnt.curvature_change_per_m < 0.003
    assert learnt.km >= 10
    assert learnt.correlation > 0.8
    assert learnt.limits["heading_degrees"] + learnt.window["width_degrees"] / 2 == pytest.approx(45, abs=1.5)
    page = (learnt.path / "report.html").read_text()
    assert all(part in page for part in ("<video", "Where the interventions", "What the policy looks at", "not safe"))


def test_ppo_learns_to_steer(folder):
    run = drive_on(folder, "ppo", steps=70_000, delay=0, delay_spread=0)
    assert run.score < 0.3 * run.straight


@pytest.mark.parametrize("algo", ["dagger", "ppo"])
@pytest.mark.parametrize("kind", ["blank", "noise"])
def test_frames_with_no_road_in_them_teach_no_more_than_steering_straight(kind, algo):
    shape = drives.recording(0, 900.0)[0].shape
    noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    drives.own(frames=noise if kind == "noise" else np.full(shape, 128, np.uint8), metres=900.0)
    run = drive_on("drive", algo, steps=70_000)
    assert run.score > 0.85 * run.straight


def test_imitation_learns_the_humans_steering(folder):
    assert drive_on(folder, "imitation", steps=30_000, episodes=2).correlation > 0.7


@pytest.mark.parametrize("algo", ["reinforce", "es"])
def test_the_other_learners_drive(algo, folder):
    run = drive_on(folder, algo, steps=3000, episodes=2, holdout=0)
    assert run.score is None
    assert run.trained["km"] == pytest.approx(1.8, abs=0.01)
    assert optomotor.eval(run, episodes=2, seed=0).score == run.trained["score"]


def test_eval_repeats_the_score_and_drives_other_drives_and_cameras(learnt):
    assert optomotor.eval(learnt, seed=0).score == learnt.score
    assert optomotor.eval(learnt, seed=0, set={"stretch": "training"}).score == learnt.trained["score"]
    wide = optomotor.eval(learnt, "road", episodes=4)
    assert (wide.stretch, wide.score < 5) == ("new roads", True)
    drives.own(seed=1)
    assert optomotor.eval(learnt, "drive", episodes=4).km == pytest.approx(1.2, abs=0.01)
    with pytest.raises(optomotor.BadInput, match="does not cover the policy's window"):
        optomotor.eval(learnt, "drive", set={"env.bonnet_px": 30})


def test_predict_on_raw_frames_sees_as_the_simulator_does(learnt, folder):
    frames, model = drives.recording(0, 900.0)[0], learnt.model
    lane = Track.recorded(model.driver.window, open_drives(Task(folder), {}), model.driver.steering, Vehicle()).lane
    simulated = np.asarray(lane.scene.seen(lane.course, Car(1.2 * 40, 0.0, 0.0), 0.0)[0])
    misses = [np.abs(model.framed(np.roll(frames[40], shift, (0, 1)))[0] - simulated).mean() for shift in NUDGES]
    assert np.argmin(misses) == 0
    assert np.corrcoef(model.predict(frames), drives.recording(0, 900.0)[2])[0, 1] > 0.25
    assert np.abs(model.framed(frames[40].repeat(2, 0).repeat(2, 1))[0] - simulated).mean() < min(misses[1:])
    drives.stills("odd", [frames[0, :, :64]])
    done = shell("predict", learnt.path, folder / "video.mp4", "odd/0.png", "--json")
    *lines, odd = map(json.loads, done.stdout.splitlines())
    assert np.corrcoef([line["curvature"] for line in lines], model.predict(frames))[0, 1] > 0.9
    assert (done.returncode, "64×64" in odd["error"]) == (2, True)


def test_an_exported_driver_takes_raw_frames(learnt):
    import onnxruntime

    frames, session = drives.recording()[0][:20], onnxruntime.InferenceSession(optomotor.export(learnt, out="m.onnx"))
    assert session.run(["action"], {"image": frames})[0][:, 0] == pytest.approx(learnt.model.predict(frames), abs=2e-4)


def test_a_portable_driver_avoids_the_operator_that_openvino_gets_wrong(learnt):
    import onnx

    graph = onnx.load(optomotor.export(learnt, out="m.onnx", portable=True)).graph
    assert "IsNaN" not in {node.op_type for node in graph.node}


def test_a_resumed_run_is_exact_and_its_drive_may_move(folder):
    shutil.copytree(folder, "drive")
    whole = drive_on("drive", steps=6000, episodes=2)
    with stopping_at(3000):
        drive_on("drive", steps=6000, episodes=2, out="broken")
    Path("drive").rename("moved")
    with pytest.raises(optomotor.BadInput, match="no longer at"):
        optomotor.resume("broken")
    with pytest.raises(optomotor.BadInput, match="another drive"):
        optomotor.resume("broken", drives.own("other", seed=1))
    assert optomotor.resume("broken", "moved", quiet=True).resumed_at == 4096
    assert same_weights(whole.path, "broken")


def test_a_policy_from_a_recording_of_road_drives_new_roads_in_the_exact_renderer():
    run = drive_on("road", target=1, set={"env.length_m": 400})
    assert (run.reached, run.stretch) == (True, "new roads")
    assert run.score <= 1.5
    assert (run.recovery["offset_m"], run.recovery["heading_degrees"]) == (1.5, 30)
    assert math.degrees(2 * math.atan(road.CAMERA.columns / 2 / road.CAMERA.focal_px)) > run.window["width_degrees"]


def test_recovery_is_reported_for_the_pose_that_was_really_tried(learnt, folder):
    driver = optomotor.load(learnt).driver
    lane = Track.recorded(driver.window, open_drives(Task(folder), {}), driver.steering, Vehicle()).lane
    recovery = passes.measure_recovery(lane, driver.policy, np.random.default_rng(0), 32, 0.0, 1.3 * lane.limits.turned)
    assert 0 < recovery.angle <= lane.limits.turned
    assert recovery.trials >= 16


@given(st.sampled_from([0.0, 0.1, 0.25, 0.6]))
def test_the_wheels_follow_a_step_in_the_steering_after_the_delay(delay):
    wheels, curvatures = Vehicle(delay).usual_wheels(np.float32(0)), []
    for _ in range(10):
        wheels = wheels.steer(np.ones((), np.float32))
        curvatures.append(float(wheels.curvature))
    assert 0.1 * sum(1 - curvature for curvature in curvatures) == pytest.approx(delay, abs=1e-5)


def test_more_delay_than_was_trained_for_shows_in_the_score(learnt):
    usual, late = (optomotor.eval(learnt, episodes=4, set={"delay": delay}) for delay in (0.15, 0.6))
    assert late.mean_offset_m > 2 * usual.mean_offset_m


@given(st.integers(1, 5), st.sampled_from([0.0, 0.1]))
def test_the_five_folds_cover_the_drive_once_and_no_training_frame_is_near_a_test_block(blocks, validation):
    drive = road.Road(length_m=1200).recording(0)
    tested = []
    for fold in range(5):
        parts = split_drives([drive], DrivingSettings(validation=validation, blocks=blocks, fold=fold, lane=1))
        training, test = (
            np.concatenate([s.distances for s in parts[name][0].stretches]) for name in ("training", "test")
        )
        assert len(parts["test"][0].stretches) == blocks
        assert np.abs(training[:, None] - test).min() > 38
        tested.append(test)
    assert len(np.unique(np.concatenate(tested))) == len(drive.stretches[0].frames)
    assert sum(map(len, tested)) < len(drive.stretches[0].frames) + 5 * blocks


def test_the_error_is_over_blocks_so_more_passes_do_not_shrink_it(learnt, folder):
    driver = learnt.model.driver
    straight = dataclasses.replace(driver, policy=jax.tree.map(np.zeros_like, driver.policy))
    (drive,) = open_drives(Task(folder), {})

    def score(spans, passes):
        track = Track.recorded(driver.window, [drive.cut(spans)], driver.steering, Vehicle())
        return score_driver(track, straight, 0, passes, recovering=False)[0]

    few, many = (score([(0, 90), (200, 290), (400, 490), (600, 690)], passes) for passes in (16, 256))
    assert many["standard_error"] > 0.6 * few["standard_error"] > 0
    assert "standard_error" not in score([(0, 90)], 16)


@pytest.mark.parametrize(("frames_in_a_lap", "seen"), [(200, 1), (1000, 0)])
def test_a_second_lap_is_not_unseen_road(frames_in_a_lap, seen):
    rng, frames = np.random.default_rng(0), np.arange(751)
    scenery = rng.integers(50, 200, size=(frames_in_a_lap, 16, 24))[frames % frames_in_a_lap]
    thumbnails = Thumbnails(frames, (scenery + rng.integers(20, size=scenery.shape)).astype(np.uint8))
    drive = dataclasses.replace(road.Road(length_m=900).recording(0), thumbnails=thumbnails)
    assert share_seen_before([drive.cut([(750, 900)])], [drive.cut([(0, 700)])]) == pytest.approx(seen, abs=0.1)


def test_init_adds_a_drive_and_keeps_what_was_learnt_and_what_was_held_out(learnt, folder):
    more = drive_on([folder, drives.own(seed=1)], init=learnt.path, steps=2000, learning_rate=1e-4)
    assert more.score < 0.15 * more.straight
    assert more.metres["test"] == pytest.approx(learnt.metres["test"] + 60, abs=4)
    with pytest.raises(optomotor.BadInput, match="fold stays as it is"):
        drive_on(folder, init=learnt.path, fold=1)
    with pytest.raises(optomotor.BadInput, match="no steering"):
        more.model.controls(drives.recording()[0][0])
