"""A result claims no more than was measured."""

import json
import re
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from conftest import noise, same_weights, save, see, stopping_at, stripes, train

import optomotor
from optomotor import BadInput
from optomotor.algorithms.novelty import is_uninformative
from optomotor.envs.interface import Transition
from optomotor.spaces import Spaces
from optomotor.sweeps.statistics import interquartile_mean, summarise_scores


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6, 10, 20, 50])
@pytest.mark.parametrize(("distribution", "least"), [("normal", 0.93), ("uniform", 0.9), ("exponential", 0.9)])
def test_a_sweeps_interval_covers_the_truth(seeds, distribution, least):
    draw = getattr(np.random.default_rng(0), distribution)
    truth = interquartile_mean(draw(size=200_000))
    intervals = np.array([summarise_scores(scores)["interval"] for scores in draw(size=(1000, seeds)).tolist()])
    assert least <= np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) <= 0.995


def test_eval_plays_other_episodes_than_the_final_score_unless_given_its_seed():
    run = train("Pendulum-v1", steps=1000)
    fresh, repeated = (optomotor.eval(run, episodes=20, seed=seed) for seed in (None, run.seed))
    assert not set(fresh.returns) & set(run.returns)
    assert (repeated.returns, repeated.fresh, fresh.fresh) == (run.returns, False, True)
    assert optomotor.eval(run, episodes=20, seed=fresh.seed).returns == fresh.returns


def test_too_few_samples_are_no_evidence_that_a_reward_is_blank():
    actions = Spaces.of(gym.spaces.Discrete(2), gym.spaces.Box(-1, 1, (12,))).actions

    def blank(steps, reward_of):
        action = np.random.default_rng(0).uniform(-1, 1, (steps, 1, 12))
        never = np.zeros((steps, 1), bool)
        return is_uninformative(Transition((), action, reward_of(action), never, never, (), never), actions)

    assert not blank(32, lambda action: np.random.default_rng(1).normal(size=action.shape[:2]))
    assert blank(32, lambda action: -np.ones(action.shape[:2]))
    assert blank(256, lambda action: -np.square(action).sum(-1))


class ShortCorridor(optomotor.World):
    """Sutton and Barto's: squares that look alike, with left and right swapped in one. No fixed action gets out."""

    max_steps = 100
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, key):
        return jnp.array(0)

    def step(self, state, action, key):
        state = jnp.maximum(state + (2 * action - 1) * jnp.where(state == 1, -1, 1), 0)
        return state, -1.0, state == 3

    def observe(self, state):
        return 0


def test_a_policy_that_needs_chance_samples_everywhere_unless_told_otherwise():
    run = train(ShortCorridor, target=-16, episodes=200)
    assert (run.deterministic, run.reached, run.model.deterministic) == (False, True, False)
    assert min(run.score, optomotor.eval(run, ShortCorridor).score) > -16
    assert optomotor.eval(run, ShortCorridor, deterministic=True).score == -100
    model = run.model
    rights = np.mean([model.predict(0) for _ in range(2000)])
    assert 0.35 < rights < 0.8
    assert len({model.predict(0, deterministic=True) for _ in range(50)}) == 1

    def exported(**asked):
        session = onnxruntime.InferenceSession(optomotor.export(run, **asked))
        return session.run(None, {"observation": np.zeros(5000, np.int64)})[0].mean()

    assert exported() == pytest.approx(rights, abs=0.06)
    assert exported(deterministic=True) in (0, 1)


def test_a_policy_that_needs_no_chance_stays_deterministic_and_has_no_warning(pole):
    assert (pole.deterministic, "warning" in pole) == (True, False)


@pytest.mark.parametrize(
    ("task", "algo", "steps", "words"),
    [
        ("Pendulum-v1", "sac", 200, "no rounds of updates.*30,000 steps"),
        ("CartPole-v1", "ppo", 1, "1 round of updates.*500,000 steps"),
    ],
)
def test_a_run_that_learnt_nothing_says_so_with_the_budget_that_it_needs(task, algo, steps, words):
    run = train(task, algo, steps=steps, episodes=3)
    assert re.search(words, run.warning)
    assert "learnt little or nothing" in (run.path / "report.html").read_text()


def test_a_resume_on_other_cores_is_not_called_exact(monkeypatch):
    for out, cores, exact in (("same", "2", True), ("other", "1", False)):
        monkeypatch.setenv("OPTOMOTOR_CORES", "2")
        with stopping_at(2):
            see(stripes(60), steps=6, out=out)
        monkeypatch.setenv("OPTOMOTOR_CORES", cores)
        assert optomotor.resume(out, stripes(60), quiet=True).exact is exact


@pytest.mark.parametrize("finetune", ["none", "last"])
def test_augment_has_an_effect_above_frozen_layers(resnet_file, finetune):
    asked = {"pretrained": resnet_file, "finetune": finetune, "size": 32, "steps": 3, "validation": 0}
    assert not same_weights(*(see(stripes(40, 32), augment=share, **asked) for share in (0.0, 1.0)))


class Hinted(optomotor.World):
    """The reward is the hint, which no observation shows."""

    max_steps = 8
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, key):
        return jax.random.normal(key)

    def step(self, state, action, key):
        return state, state, True

    def observe(self, state):
        return 0

    def hints(self, state):
        return state[None]


def test_the_critic_sees_a_worlds_hints():
    run = train(Hinted, steps=30_000)
    assert json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])["explained_variance"] > 0.9
    assert run.model.predict(0) in (0, 1)
    with pytest.raises(BadInput, match="learns from a drive"):
        train(Hinted, "imitation")


def test_test_boxes_have_no_say_in_the_detectors_settings():
    for split, count, boxes in (("train", 8, 1), ("test", 2, 100)):
        for number in range(count):
            save(f"set/{split}/{number}.png", noise(number + 10 * boxes, 64))
            Path(f"set/{split}/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n" * boxes)
    Path("set/classes.txt").write_text("cell")
    run = see("set", steps=1)
    assert "proposals = 48" in (run.path / "config.toml").read_text()
    assert "it made 1 update" in run.warning
