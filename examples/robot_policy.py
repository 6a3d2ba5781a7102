"""A robot policy that plans in one network evaluation, from recording to closed loop.

A scripted demonstrator passes a block on a random side, grasps an item behind it, and carries the item home.
Its actions are a velocity and a gripper command, which is closed for about half of each episode.

    python examples/robot_policy.py
"""

import argparse

import numpy as np

import isofm

BLOCK_RADIUS, GRASP_RADIUS, MAX_SPEED = 0.25, 0.1, 0.08
HOME, WAYPOINT = np.array([0, -0.8]), np.array([0.55, 0])
MAX_STEPS = 100


class FetchEnvironments:
    """A batch of planar grippers. The block is a disk at the origin, and does not obstruct motion."""

    def __init__(self, count, rng):
        self.position = HOME + rng.uniform(-0.1, 0.1, (count, 2))
        self.item = -HOME + rng.uniform(-1, 1, (count, 2)) * [0.3, 0.1]
        self.is_holding, self.has_collided, self.is_done = np.zeros((3, count), bool)

    def get_observation(self):
        return {"position": self.position, "item": self.item, "is_holding": self.is_holding}

    def step(self, action):
        is_near_item = np.linalg.norm(self.item - self.position, axis=1) < GRASP_RADIUS
        self.is_holding = (action[:, 2] == 1) & (self.is_holding | is_near_item)
        self.position = self.position + action[:, :2] * ~self.is_done[:, None]
        self.item = np.where(self.is_holding[:, None], self.position, self.item)
        self.has_collided |= np.linalg.norm(self.position, axis=1) < BLOCK_RADIUS
        self.is_done |= np.linalg.norm(self.item - HOME, axis=1) < GRASP_RADIUS


class Demonstrator:
    def __init__(self, count, rng):
        self.rng, self.waypoint = rng, WAYPOINT * rng.permutation(np.resize([-1, 1], count))[:, None]

    def select_action(self, observation):
        position, item, is_holding = (observation[name] for name in ("position", "item", "is_holding"))
        goal = np.where(is_holding[:, None], HOME, item)
        has_passed_block = position[:, 1] * np.sign(goal[:, 1]) > -0.05
        offset = np.where(has_passed_block[:, None], goal, self.waypoint) - position
        velocity = offset * MAX_SPEED / np.linalg.norm(offset, axis=1, keepdims=True).clip(MAX_SPEED)
        is_closed = np.linalg.norm(item - position, axis=1) < GRASP_RADIUS / 2
        return np.c_[velocity + self.rng.normal(0, 0.008, velocity.shape), is_closed].astype(np.float32)


def run_episodes(policy, count, rng):
    """Return the recording of `count` episodes, and the final environments."""
    environments, steps, is_active = FetchEnvironments(count, rng), [], []
    while len(steps) < MAX_STEPS and not environments.is_done.all():
        observation = environments.get_observation()
        steps.append(observation | {"action": policy.select_action(observation)})
        is_active.append(~environments.is_done)
        environments.step(steps[-1]["action"])
    mask = np.stack(is_active, axis=1)
    recording = {name: np.stack([step[name] for step in steps], axis=1)[mask] for name in steps[0]}
    return recording | {"episode_ends": mask.sum(1).cumsum()}, environments


def compute_statistics(recording, environments):
    episodes = np.split(recording["position"], recording["episode_ends"][:-1])
    passes_left = [path[(path[:, 1] > 0).argmax(), 0] < 0 for path in episodes]
    return {
        "succeeds": np.mean(environments.is_done & ~environments.has_collided),
        "collides": environments.has_collided.mean(),
        "goes left": np.mean(passes_left),
        "closed": np.mean(recording["action"][:, 2] == 1),
        "open": np.mean(recording["action"][:, 2] == 0),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=1000, help="to score the policy on")
    args = parser.parse_args(argv)

    rng, test_rng = np.random.default_rng(0), np.random.default_rng(5)
    recording, environments = run_episodes(Demonstrator(200, rng), 200, rng)
    policy = isofm.train(recording, updates=args.updates).policy(seed=0)
    results = {
        "demonstrator": compute_statistics(recording, environments),
        "isofm, 1 evaluation": compute_statistics(*run_episodes(policy, args.episodes, test_rng)),
    }
    print(" " * 20 + "".join(f"{name:>11}" for name in results["demonstrator"]))
    for name, statistics in results.items():
        print(f"{name:20}" + "".join(f"{value:11.1%}" for value in statistics.values()))
    return results


if __name__ == "__main__":
    main()
