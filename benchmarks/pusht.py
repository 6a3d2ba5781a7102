"""Push-T in closed loop: isofm at one evaluation, against a diffusion policy and plain flow matching at ten.

    pip install gymnasium pygame-ce "pymunk<7" shapely opencv-python-headless
    pip install --no-deps gym-pusht
    python benchmarks/pusht.py pusht.npz --out runs/pusht

Everything runs on one thread, and budgets are CPU time, so other load on the machine matters little.
Finished models and rollouts are kept in --out, and repeating the command continues after them.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from gym_pusht.envs import PushTEnv
from PIL import Image
from safetensors.torch import load_file, save_file
from timing import Timer, format_range, print_table

import isofm
from isofm.model.policy import Policy

EPISODE_STEPS, SUCCESS_COVERAGE = 300, 0.95
FIRST_SEEDS = {"test": 0, "validation": 10_000}
BASELINE_STEPS, BASELINE_TIME_RATIO = 10, 2
METHODS = ("isofm", "flow", "diffusion", "isofm-pixels")


class Environment(PushTEnv):
    """gym-pusht's environment. It skips the coverage computation while the block is at rest."""

    _pose = None

    def _get_coverage(self):
        if (pose := (*self.block.position, self.block.angle)) != self._pose:
            self._pose, self._coverage = pose, super()._get_coverage()
        return self._coverage


def run_episodes(policy, seeds, has_pixels=False, on_step=None):
    """Each episode's best coverage. An episode ends at success, as the environment defines it."""
    environments = [Environment(obs_type="pixels_agent_pos" if has_pixels else "state") for _ in seeds]
    observations = [env.reset(seed=seed)[0] for env, seed in zip(environments, seeds, strict=True)]
    best = np.zeros(len(seeds))
    policy.reset()
    for _ in range(EPISODE_STEPS):
        actions = policy.select_action(stack_observations(observations)).astype(np.float64)
        for index in np.flatnonzero(best <= SUCCESS_COVERAGE):
            observations[index], *_, info = environments[index].step(actions[index])
            best[index] = max(best[index], info["coverage"])
            if on_step:
                on_step(environments[index])
    return best


def stack_observations(observations):
    if isinstance(observations[0], dict):
        return {name: np.stack([row[name] for row in observations]) for name in observations[0]}
    return np.stack(observations)


def render_recording(recording):
    """The recording with 96 x 96 frames and the pusher's position in place of the state."""
    environment = Environment(obs_type="pixels")
    environment.reset()
    frames = np.empty((len(recording["state"]), 96, 96, 3), np.uint8)
    for index, state in enumerate(recording["state"].tolist()):
        environment.block.angle = state[4]  # first, since rotating moves the block's origin
        environment.agent.position, environment.block.position = state[:2], state[2:4]
        for body in (environment.agent, environment.block):
            environment.space.reindex_shapes_for_body(body)
        frames[index] = environment.get_obs()
    arrays = {name: recording[name] for name in ("action", "episode_ends")}
    return arrays | {"pixels": frames, "agent_pos": recording["state"][:, :2]}


def train_on_cpu_clock(recording, minutes, **settings):
    with mock.patch("isofm.training.budget.time", SimpleNamespace(monotonic=time.process_time)):
        return isofm.train(
            recording, minutes=minutes, device="cpu", start_time=time.process_time(), **settings
        )


def load_or_train(method, seed, args):
    """The method's policy, which is trained unless --out has it."""
    path, recording = args.out / f"{method}-{seed}.safetensors", dict(np.load(args.data))
    baseline_minutes = BASELINE_TIME_RATIO * args.minutes
    if method == "diffusion":
        from diffusion_policy import DiffusionModel

        model = DiffusionModel(recording, seed)
        if not path.exists():
            save_file(model.fit(60 * baseline_minutes).state_dict(), path)
        model.load_state_dict(load_file(path))
        return Policy(model, BASELINE_STEPS, n_action_steps=None, seed=seed)
    if not path.exists():
        if method == "flow":
            generator = train_on_cpu_clock(recording, baseline_minutes, seed=seed, recipe="fm", times="wide")
        else:
            recording = render_recording(recording) if method == "isofm-pixels" else recording
            generator = train_on_cpu_clock(recording, args.minutes, seed=seed)
        generator.save(path)
    return isofm.load(path, device="cpu").policy(steps=BASELINE_STEPS if method == "flow" else 1, seed=seed)


def measure_coverage(method, seed, args):
    path = args.out / f"{method}-{seed}-{args.split}-{args.episodes}.json"
    if not path.exists():
        seeds = range(FIRST_SEEDS[args.split], FIRST_SEEDS[args.split] + args.episodes)
        coverage = run_episodes(load_or_train(method, seed, args), seeds, method == "isofm-pixels")
        path.write_text(json.dumps(coverage.tolist()))
    return json.loads(path.read_text())


def format_coverage_row(method, args):
    coverage = np.array([measure_coverage(method, seed, args) for seed in range(args.seeds)])
    standard_error = coverage.mean(0).std(ddof=1) / np.sqrt(args.episodes)
    by_seed = ", ".join(f"{mean:.3f}" for mean in coverage.mean(1))
    success_rate = (coverage > SUCCESS_COVERAGE).mean()
    return method, f"{coverage.mean():.3f} ± {standard_error:.3f}", by_seed, f"{success_rate:.0%}"


def create_onnx_call(method, args):
    """A function that computes one chunk, at batch size 1 on one thread of ONNX Runtime."""
    import onnxruntime

    path = args.out / f"{method}.onnx"
    if not path.exists():
        load_or_train(method, 0, args).export(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rng = onnxruntime.InferenceSession(path, options), np.random.default_rng(0)
    inputs = {node.name: rng.random((1, *node.shape[1:]), np.float32) for node in session.get_inputs()}
    call_count = BASELINE_STEPS if method == "diffusion" else 1  # its export is the U-Net alone
    return lambda: [session.run(None, inputs) for _ in range(call_count)]


def print_latencies(args):
    calls = {method: create_onnx_call(method, args) for method in args.methods if method != "isofm-pixels"}
    with mock.patch("timing.time", SimpleNamespace(perf_counter=time.process_time)):
        seconds = Timer(rounds=15, seconds=0.05).run(calls)
    rows = ((method, format_range(1000 * values, ".3f")) for method, values in seconds.items())
    print_table("Latency of a chunk", ("method", "CPU ms"), rows)


def write_animation(policy, seed, path):
    frames = []
    (coverage,) = run_episodes(
        policy, [seed], on_step=lambda environment: frames.append(environment.render())
    )
    images = [Image.fromarray(frame).resize((256, 256), Image.Resampling.BOX) for frame in frames[::-2][::-1]]
    palette = images[0].quantize(16)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    first.save(path, save_all=True, append_images=rest, duration=[100] * len(rest) + [1500], loop=0)
    print(f"{path}: episode {seed}, best coverage {coverage:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="an .npz of `state`, `action` and `episode_ends`")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--minutes", type=float, default=5, help="isofm's CPU time; baselines get twice that")
    parser.add_argument("--seeds", type=int, default=3, help="the number of training seeds")
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument("--split", choices=FIRST_SEEDS, default="test", help="choose settings on validation")
    parser.add_argument("--latency", action="store_true", help="also time the ONNX exports")
    parser.add_argument("--animation", type=int, metavar="EPISODE", help="also write it as rollout.gif")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.out /= f"{args.minutes:g}-minutes"
    args.out.mkdir(parents=True, exist_ok=True)

    header = "method", "best coverage", "by training seed", f"episodes above {SUCCESS_COVERAGE}"
    print_table("Push-T", header, map(partial(format_coverage_row, args=args), args.methods))
    if args.latency:
        print_latencies(args)
    if args.animation is not None:
        write_animation(load_or_train("isofm", 0, args), args.animation, args.out / "rollout.gif")


if __name__ == "__main__":
    main()
