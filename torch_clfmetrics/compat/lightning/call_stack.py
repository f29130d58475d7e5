"""Find Lightning's private methods on the call stack, as a metric has no Trainer reference.

If Lightning renamed such a method, the search would find no frame, and features such as the removal
of sampler padding would be silently disabled. To prevent that, a missing name raises a
`RuntimeError` while a Trainer runs.
"""

import importlib
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from types import FrameType
from typing import NamedTuple

# The two import names under which Lightning is distributed.
PACKAGES = ("pytorch_lightning", "lightning.pytorch")


class PrivateMethod(NamedTuple):
    """A method of Lightning whose frames this package recognizes."""

    module_name: str
    """The dotted name of its module, relative to one of `PACKAGES`."""
    class_name: str
    name: str
    required_names: tuple[str, ...] = ()
    """The local variables and attributes that its code must use."""


_EVALUATION_LOOP = ("loops.evaluation_loop", "_EvaluationLoop")
_TRAINING_LOOP = ("loops.training_epoch_loop", "_TrainingEpochLoop")
_RESULTS_MODULE = "trainer.connectors.logger_connector.result"
_STEP_VARIABLES = ("batch", "batch_idx", "using_dataloader_iter")

# Each of these two methods runs one step, with `_STEP_VARIABLES` among its local variables.
EVALUATION_STEP = PrivateMethod(*_EVALUATION_LOOP, "_evaluation_step", _STEP_VARIABLES)
TRAINING_STEP = PrivateMethod(*_TRAINING_LOOP, "advance", _STEP_VARIABLES)
# Puts the model into evaluation mode.
EVALUATION_START = PrivateMethod(*_EVALUATION_LOOP, "_on_evaluation_model_eval")
# Runs a whole validation or test loop.
EVALUATION_RUN = PrivateMethod(*_EVALUATION_LOOP, "run")
# Returns the value of a logged metric, and computes it if necessary.
RESULT_COMPUTE = PrivateMethod(_RESULTS_MODULE, "_ResultCollection", "_get_cache")
# Records one call of `self.log`, whose arguments are in the attribute `meta`.
RESULT_UPDATE = PrivateMethod(_RESULTS_MODULE, "_ResultMetric", "update", ("meta",))
# Saves a checkpoint when SLURM signals that the job must be requeued.
REQUEUE_HANDLER = PrivateMethod(
    "trainer.connectors.signal_connector", "_SignalConnector", "_slurm_sigusr_handler_fn"
)
_METHODS = (
    REQUEUE_HANDLER,
    EVALUATION_STEP,
    TRAINING_STEP,
    EVALUATION_START,
    EVALUATION_RUN,
    RESULT_COMPUTE,
    RESULT_UPDATE,
)


def index_by_name(*methods: PrivateMethod) -> dict[str, PrivateMethod]:
    """Return `methods` keyed by their `name`, as `find_frame` takes them."""
    return {method.name: method for method in methods}


def find_frame(methods: Mapping[str, PrivateMethod]) -> FrameType | None:
    """Return the innermost frame of one of `methods` on the call stack, or None.

    Raises:
        RuntimeError: If a Trainer is running, and its package lacks a required private name.
    """
    for package in PACKAGES:
        if package in sys.modules and find_missing_names(package):
            require_private_names()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        method = methods.get(frame.f_code.co_name)
        if method is not None and frame.f_globals["__name__"].endswith(method.module_name):
            return frame
        frame = frame.f_back
    return None


def require_private_names() -> None:
    """Raise a `RuntimeError` if a Trainer is running, and its package lacks a private name."""
    for package in PACKAGES:
        missing = find_missing_names(package) if package in sys.modules else []
        if missing and _is_trainer_running(package):
            raise RuntimeError(
                f"torch_clfmetrics needs {', '.join(missing)} in {package} to count each row once "
                f"and to check `self.log`, but version {sys.modules[package].__version__} lacks "
                "these private names. Upgrade torch_clfmetrics, or install an earlier version of "
                "Lightning."
            )


@cache
def find_missing_names(package: str) -> list[str]:
    """Return the private methods and variables that the imported `package` lacks."""
    missing = []
    for method in _METHODS:
        qualified_name = f"{method.class_name}.{method.name}"
        try:
            module = importlib.import_module(f"{package}.{method.module_name}")
            function = getattr(getattr(module, method.class_name), method.name)
        except (ImportError, AttributeError):
            missing.append(f"`{qualified_name}`")
            continue
        code = getattr(inspect.unwrap(function), "__code__", None)
        # A profiler or a test may have wrapped the method, and then its own code cannot be
        # inspected.
        if code is not None and code.co_filename == module.__file__:
            used_names = {*code.co_varnames, *code.co_cellvars, *code.co_names}
            missing_variables = [name for name in method.required_names if name not in used_names]
            missing += [f"`{name}` in `{qualified_name}`" for name in missing_variables]
    return missing


def is_any_trainer_running() -> bool:
    """Return whether a Trainer from one of `PACKAGES` is on the call stack."""
    return any(package in sys.modules and _is_trainer_running(package) for package in PACKAGES)


def _is_trainer_running(package: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(f"{package}.trainer"):
            return True
        frame = frame.f_back
    return False
