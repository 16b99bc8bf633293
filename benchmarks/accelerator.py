"""On a machine with a GPU: every algorithm, and the two speeds. python benchmarks/accelerator.py FASHION_FOLDER"""

import subprocess
import sys
import tempfile

from harness import HERE, ours, peer, verb

BRIEFLY = {
    "vacuum-grid": ["ppo", "reinforce", "q-table", "dqn", "pqn", "es"],
    "vacuum-wheels": ["sac"],
    "road": ["dagger", "ppo", "imitation"],
    "shapes": ["cnn", "mlp", "sdae", "autoencoder", "pca"],
    "shapes-boxes": ["faster-rcnn"],
}

# In a process of its own, since JAX takes most of a GPU's memory as it starts.
if subprocess.run([sys.executable, "-c", "import jax; print(jax.devices('gpu'))"], check=False).returncode:
    sys.exit("There is no GPU. Install the cuda extra.")

for task, algos in BRIEFLY.items():
    for algo in algos:
        with tempfile.TemporaryDirectory() as folder:
            run = ours(task, "--algo", algo, "--steps", 50 if "shapes" in task else 5000, out=f"{folder}/run")
            after = verb("resume", run["run"], "--steps", run["steps"] + 10, JAX_PLATFORMS="cpu")
            print(f"{algo} on {task}: {run['score']:.4g}, and resumed on the CPU {after['score']:.4g}", flush=True)

run = ours("vacuum")
first, last = run["rows"][1], run["rows"][-1]
rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
print(f"ppo on vacuum: {rate:,.0f} steps a second, and a score of {run['score']:.0f}")

ours(sys.argv[1], "--epochs=20", "--set=validation=0")  # Fills the cache.
for epochs in (20, 40):
    run = ours(sys.argv[1], f"--epochs={epochs}", "--set=validation=0")
    seconds = run["rows"][-1]["seconds"] - run["rows"][0]["seconds"]
    print(f"Fashion-MNIST, {epochs} epochs: {run['score']:.4f} after {seconds:.1f} s of training")
if (HERE.parent / ".venv-vision").exists():
    print("PyTorch:", peer("vision", "torch_cnn.py", folder=sys.argv[1], epochs=20, seed=0, width=48, device="cuda"))
