"""A whole kind of task in one file: fit a straight line to the points of a `.points` file, by gradient descent."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from optomotor import registry, settings
from optomotor.exports.signatures import Signature, TensorSpec
from optomotor.reports.figures import Figures
from optomotor.tasks.kind import Kind
from optomotor.tasks.loading import load_network, save_model
from optomotor.training.job import Job
from optomotor.training.plan import Plan, with_budget

USUAL_STEPS = 200


@dataclasses.dataclass(frozen=True)
class Descent:
    """Gradient descent on the squared error."""

    learning_rate: float = settings.setting(0.3, "The step size.", 0, 1)


def error(line, points):
    return float(np.square(np.polyval(line, points[:, 0]) - points[:, 1]).mean())


class LineJob(Job):
    metric = "squared_error"
    steps = 0

    def __init__(self, algorithm, points):
        self.algorithm, self.line = algorithm, np.zeros(2, np.float32)
        self.train, self.validation, self.test = points[::3], points[1::3], points[2::3]

    def advance(self, progress, config):
        x, y = self.train.T
        residual = np.polyval(self.line, x) - y
        self.line -= self.algorithm.learning_rate * np.array([(residual * x).mean(), residual.mean()])
        self.steps += 1
        return {"squared_error": error(self.line, self.train)}

    def save(self):
        return {"line": self.line}, {"steps": self.steps}

    def restore(self, arrays, header):
        self.line, self.steps = arrays["line"].copy(), header["steps"]

    def save_model(self, folder):
        save_model(folder.model, Regression.name, {"line": self.line}, {})

    def finish(self, loop, folder):
        self.save_model(folder)
        return {"metric": self.metric, "score": error(self.line, self.test)}


class Regression(Kind):
    name = "regression"
    subject = "points"
    metric = LineJob.metric
    lower_is_better = True

    def recognises(self, task):
        return isinstance(task.given, str) and Path(task.given).suffix == ".points"

    @contextlib.contextmanager
    def plan(self, request):
        algorithm = settings.build(request.algorithm, request.config.settings)
        job = LineJob(algorithm, np.loadtxt(request.task.given))
        config = request.config.override(settings.values_of(algorithm))
        yield Plan(with_budget(config, USUAL_STEPS), job, USUAL_STEPS, job.finish)

    def restore(self, arrays, header, encoder_module):
        return arrays["line"]

    def evaluate(self, request):
        test = np.loadtxt(request.config.task)[2::3]
        return {"metric": self.metric, "score": error(load_network(request.folder), test)}

    def figures(self, run):
        return Figures(notes=[f"The slope is {load_network(run.folder)[0]:.2f}."])

    def signature(self, line):
        def differences(session):
            x = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
            yield np.abs(session({"x": x})[0] - np.polyval(line, x))

        x, y = TensorSpec("x", "float32", (1,), "A point."), TensorSpec("y", "float32", (1,), "The line there.")
        return Signature("line", [x], [y], differences, function=lambda x: [line[0] * x + line[1]])


def register():
    registry.register_kind(Regression, {"descent": Descent})
