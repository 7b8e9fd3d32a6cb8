"""Fits y = 3x - 2 by gradient descent, slowly, and goes on from its checkpoint if there is one."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

STEPS = int(os.environ.get("STEPS", "300"))
STEP_S = float(os.environ.get("STEP_S", "0.02"))
CRASH_AT = int(os.environ.get("CRASH_AT", "0"))
CHECKPOINT = Path("state.json")

stopping = False


def stop(*_):
    global stopping
    stopping = True


def save(state):
    """The rename means that the checkpoint is never half written."""
    draft = CHECKPOINT.with_suffix(".new")
    draft.write_text(json.dumps(state))
    draft.replace(CHECKPOINT)


def learn(state):
    # Each sample depends only on the step, so a resumed run gives the result of an unbroken one.
    x = random.Random(state["step"]).uniform(-1, 1)
    error = state["w"] * x + state["b"] - (3 * x - 2)
    state["w"] -= 0.1 * error * x
    state["b"] -= 0.1 * error
    state["step"] += 1
    time.sleep(STEP_S)


def main():
    signal.signal(signal.SIGTERM, stop)
    state = {"step": 0, "w": 0.0, "b": 0.0}
    if CHECKPOINT.exists():
        state = json.loads(CHECKPOINT.read_text())
    first_step = state["step"]
    print(f"starting at step {first_step}", flush=True)
    while state["step"] < STEPS:
        learn(state)
        if state["step"] % 25 == 0 or stopping:
            save(state)
        if stopping:
            print(f"stopped at step {state['step']}", flush=True)
            sys.exit(128 + signal.SIGTERM)
        if state["step"] == CRASH_AT and first_step == 0:
            print(f"crashing at step {CRASH_AT}", flush=True)
            sys.exit(1)
    Path("model.json").write_text(json.dumps(state))
    print(f"done: y = {state['w']:.2f}x {state['b']:+.2f}")


if __name__ == "__main__":
    main()
