"""If Lightning renames a private name, required lookups raise and fast paths fall back."""

import pytest
import pytorch_lightning
from pytorch_lightning.loops.evaluation_loop import _EvaluationLoop
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection

from tests.lightning.harness import (
    MetricLoggingModule,
    PassthroughModule,
    create_loader,
    create_trainer,
)
from tests.support.samples import (
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.compat.lightning import call_stack, log_calls, loops
from torch_clfmetrics.lightning import Evaluator

pytestmark = pytest.mark.usefixtures("reference")
BATCH = make_batch(12)


@pytest.fixture(autouse=True)
def _clear_missing_names_cache():
    call_stack.find_missing_names.cache_clear()
    yield
    call_stack.find_missing_names.cache_clear()


@pytest.fixture
def renamed_evaluation_step(monkeypatch):
    """Remove `_evaluation_step` from the class, while instances can still call it."""
    method = _EvaluationLoop._evaluation_step

    def get_attribute(loop, name):
        if name != "_evaluation_step":
            raise AttributeError(name)
        return method.__get__(loop)

    monkeypatch.delattr(_EvaluationLoop, "_evaluation_step")
    monkeypatch.setattr(_EvaluationLoop, "__getattr__", get_attribute, raising=False)


class BatchLookupModel(PassthroughModule):
    """A module whose step looks up the current batch, using Lightning's private names."""

    def step(self, stage, batch, batch_idx):
        loops.get_current_batches()


@pytest.mark.parametrize("package", call_stack.PACKAGES)
def test_installed_lightning_has_every_private_name(package):
    pytest.importorskip(package)
    assert call_stack.find_missing_names(package) == []


@pytest.mark.usefixtures("renamed_evaluation_step")
def test_renamed_method_raises_in_a_trainer():
    with pytest.raises(
        RuntimeError, match=r"needs `_EvaluationLoop\._evaluation_step`"
    ) as error_info:
        create_trainer().validate(BatchLookupModel(), create_loader(*BATCH), verbose=False)
    assert pytorch_lightning.__version__ in str(error_info.value)


@pytest.mark.usefixtures("renamed_evaluation_step")
def test_renamed_method_does_not_raise_outside_a_trainer():
    assert loops.get_current_batches() is None


def test_renamed_local_variable_raises_in_a_trainer(monkeypatch):
    method = _EvaluationLoop._evaluation_step
    names = ["renamed_batch" if name == "batch" else name for name in method.__code__.co_varnames]
    monkeypatch.setattr(method, "__code__", method.__code__.replace(co_varnames=tuple(names)))
    with pytest.raises(RuntimeError, match=r"needs `batch` in `_EvaluationLoop\._evaluation_step`"):
        create_trainer().validate(BatchLookupModel(), create_loader(*BATCH), verbose=False)


def raise_key_error(frame_variables):
    """Replace `_get_log_arguments`, as if Lightning had renamed its argument `rank_zero_only`."""
    raise KeyError("rank_zero_only")


@pytest.mark.parametrize("change", ["argument name", "method signature"])
def test_log_dict_fast_path_falls_back_to_log(change, monkeypatch):
    """The fast path records a repeated `log_dict` call's values without calling `log`.

    After either simulated change to Lightning, every key must reach `log` in every step.
    """
    original_update_metrics, original_log = _ResultCollection.update_metrics, _ResultCollection.log
    logged_names = []
    is_logging = False

    def record_log(results, hook, name, *args, **kwargs):
        nonlocal is_logging
        logged_names.append(name)
        is_logging = True
        original_log(results, hook, name, *args, **kwargs)
        is_logging = False

    def update_only_from_log(results, *args):
        """Raise for a direct call, as if the signature had changed, but accept `log`'s calls."""
        if not is_logging:
            raise TypeError("update_metrics() missing 1 required positional argument")
        original_update_metrics(results, *args)

    monkeypatch.setattr(_ResultCollection, "log", record_log)
    if change == "argument name":
        monkeypatch.setattr(log_calls, "_get_log_arguments", raise_key_error)
    else:
        monkeypatch.setattr(_ResultCollection, "update_metrics", update_only_from_log)
    expected_values = to_logged_values(compute_expected_values(*BATCH))
    (actual,) = create_trainer().validate(
        MetricLoggingModule(build_collection()), create_loader(*BATCH), verbose=False
    )
    assert_close(actual, expected_values)
    assert sorted(logged_names) == sorted([*expected_values] * len(create_loader(*BATCH)))


def test_evaluator_fast_path_falls_back_to_log(monkeypatch):
    """Simulate a Lightning version whose evaluation loop has no `_logged_outputs`.

    `Evaluator` cannot add its values to that private list directly, so it must call `log`.
    """
    monkeypatch.setattr(loops, "supports_printed_columns", lambda trainer: False)
    monkeypatch.delattr(loops, "get_printed_columns")  # It returns `_logged_outputs`.
    (actual,) = create_trainer(Evaluator(build_collection())).validate(
        PassthroughModule(), create_loader(*BATCH), verbose=False
    )
    assert_close(actual, to_logged_values(compute_expected_values(*BATCH), "val/"))
